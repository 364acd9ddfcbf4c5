# Fill a region, given the scan around it.
name: inpaint
