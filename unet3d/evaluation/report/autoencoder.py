"""The section on an autoencoder, in its own report and in that of a model on its latents."""

from dataclasses import asdict

from unet3d.evaluation.metrics.reconstruction import Reconstruction
from unet3d.evaluation.report.pictures import patient_sheet
from unet3d.evaluation.report.report import Section, Table


def autoencoder_section(found: Reconstruction) -> Section:
    unit, psnr, ssim = found.geometry.modality.unit, found.psnr.estimate, found.ssim.estimate
    errors = {name: metric.estimate for name, metric in found.absolute_error.items()}
    biases = {name: metric.estimate for name, metric in found.bias.items()}
    listed = ", ".join(f"{name} {error.value:.0f}" for name, error in errors.items())
    caption = "Real scans, each followed by its reconstruction"
    return Section(
        "The autoencoder",
        findings=[
            f"The autoencoder, on {found.side} scans: PSNR {psnr.value:.1f} dB, SSIM "
            f"{ssim.value:.3f}. Mean error in {unit}: {listed}."
        ],
        text=f"No sample can be sharper than this. PSNR {psnr} dB, SSIM {ssim}.",
        tables=[
            Table(
                ["Tissue", f"Mean absolute error ({unit})", f"Bias ({unit})"],
                [[name, str(errors[name]), str(biases[name])] for name in errors],
            )
        ],
        pictures=[patient_sheet(caption, found.shown, found.geometry)],
        record={
            "autoencoder": {
                "scans": found.side,
                "psnr_db": asdict(psnr),
                "ssim": asdict(ssim),
                f"absolute_error_{unit.lower()}": {n: asdict(each) for n, each in errors.items()},
                f"bias_{unit.lower()}": {n: asdict(each) for n, each in biases.items()},
            }
        },
    )
