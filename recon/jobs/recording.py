"""What a job's output is to hold, and the record that says how it was made."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.toolkit import Description
from recon.jobs import export_metadata
from recon.pipeline.context import Context
from recon.pipeline.export_record import record_of
from recon.pipeline.exporting import ExportJob
from recon.pipeline.job import Job
from recon.pipeline.request import JobRequest
from recon.pipeline.result import solver_facts
from recon.scans.exported import RECORD_KEY
from recon.settings.config import settings_to_record

NXTOMO_SUFFIXES = (".nxs", ".nx")


def description_of(
    job: Job, asked: JobRequest, context: Context, path: Path, facts: dict[str, Any]
) -> Description:
    """`asked` is the request before anything was found from the views. `facts` are recorded too."""
    details = facts | {"source": asked.selection.name, "center": job.center}
    if isinstance(job, ExportJob):
        return _of_export(job, path, details)
    scan, steps = asked.selection.scan, [step.name for step in asked.steps]
    stated = scan._settings.keys() - scan._given.keys()
    details |= {
        "options": job.request.options.record(),
        "settings": settings_to_record(asked.options.record(), stated, steps),
        "algorithm": job.algorithm_name(context.device).removesuffix("-half"),
        **solver_facts(job, context),
        "origin": list(job.origin),
        "voxel_size": job.voxel_size,
        **(
            {} if job.voxel_size else {"voxel_pixels": job.geometry.grid.voxel * job.geometry.pixel}
        ),
        "units": job.request.units,
        "output_range": job.encoding.span and list(job.encoding.span),
        "clipped_fraction": job.clipped_fraction(context.damage),
    }
    first, dtype = job.request.slices.start, job.encoding.dtype
    return Description(
        job.shape, dtype, first_slice=first, details=details, time_points=job.time_points
    )


def _of_export(job: ExportJob, path: Path, details: dict[str, Any]) -> Description:
    exported, selection = record_of(job), job.request.selection
    given = {"exported": exported, "degrees": np.degrees(selection.angles)}
    dataset, decorate = (
        Description.dataset,
        functools.partial(export_metadata.add_data_exchange, **given),
    )
    if path.suffix.lower() in NXTOMO_SUFFIXES:
        dataset, title = export_metadata.NXTOMO_VIEWS, Path(selection.name).name
        decorate = functools.partial(export_metadata.add_nxtomo, **given, title=title)
    details |= {RECORD_KEY: exported.as_record(), "dataset": dataset}
    attributes = export_metadata.dataset_attributes(exported)
    return Description(job.shape, job.encoding.dtype, dataset, 0, details, decorate, 0, attributes)
