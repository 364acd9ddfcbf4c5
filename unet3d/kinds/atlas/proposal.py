def atlas_proposer(request):
    return None
