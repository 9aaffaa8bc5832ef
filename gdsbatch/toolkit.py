"""The private parts of gdsbatch that `recon` may use. It imports no other private module.

These names are not public, and may change in any release. Each is imported when it is first used.
"""

from typing import TYPE_CHECKING

from gdsbatch.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from gdsbatch.formats import names
    from gdsbatch.formats.flat import Raw
    from gdsbatch.formats.frames import Frame, stack_frames
    from gdsbatch.formats.hdf5 import find_dataset, frame_group, group_layout, open_hdf5, walk
    from gdsbatch.formats.hdf5.files import is_being_written
    from gdsbatch.formats.layout import Extents, Layout
    from gdsbatch.formats.opening import format_of, open_layout
    from gdsbatch.formats.series import series_frames, series_layout
    from gdsbatch.formats.txrm import Txrm, open_txrm
    from gdsbatch.formats.volumes import format_for
    from gdsbatch.formats.volumes.base import Description, SliceMap, slice_names, time_point_names
    from gdsbatch.formats.zarr import find_array, read_small
    from gdsbatch.read.array import DiskArray
    from gdsbatch.read.counts import Counts
    from gdsbatch.read.origin import Origin, fingerprint
    from gdsbatch.read.streamer import limit_to_read
    from gdsbatch.runtime import console, driver, foreign
    from gdsbatch.runtime.device import CPU, Array, Device, choose_device, cpu_count, device_of
    from gdsbatch.runtime.durable import replacing, write_at, write_whole
    from gdsbatch.runtime.errors import as_flags, cause, reported_as, unreadable
    from gdsbatch.runtime.files import File
    from gdsbatch.runtime.html import html_messages, html_table
    from gdsbatch.runtime.kernels import Kernel, blocks_for, in_threads
    from gdsbatch.runtime.lazy import lazy_module
    from gdsbatch.runtime.locks import Permit
    from gdsbatch.runtime.lru import LruCache
    from gdsbatch.runtime.mounts import free_space, nearest_existing
    from gdsbatch.runtime.paths import user_path
    from gdsbatch.runtime.sizes import (
        MIB,
        format_size,
        limit_too_small,
        parse_size,
        round_down,
        round_up,
    )
    from gdsbatch.runtime.tracebacks import notebook_traceback, warn_user
    from gdsbatch.transport.engines import choose_engine
    from gdsbatch.transport.gds import gds_mode
    from gdsbatch.write.array import WritableArray
    from gdsbatch.write.journal import Journal
    from gdsbatch.write.publishing import PendingOutput
    from gdsbatch.write.scratch import Record, ScratchFile
    from gdsbatch.write.writers import attach
    from gdsbatch.write.writers.base import MOST_STAGING, Share, least_staging

__getattr__ = lazy_exports(__name__)
