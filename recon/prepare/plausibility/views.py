"""Judging the views, from what a whole job noted of them. A fault gets one warning: its cause."""

import math

import numpy as np

from gdsbatch import InputError
from recon.geometry.weights import is_full_turn
from recon.prepare.damage import DamageLog
from recon.prepare.plausibility.flats import WRAPPED
from recon.prepare.plausibility.profiles import Profile, band_profiles
from recon.scans.selection import ScanSelection
from recon.settings.messages import Messages, listed

# A view is blank if it has less than this fraction of the usual light. Air columns correct a weak
# beam, so with them the fraction is lower.
_DIM, _DIM_WITH_AIR = 0.2, 0.05
# A turning sample does not change the light by this factor from one angle to the next.
_ABRUPT = 3
# A beam may drift by this factor. Air that is brighter or dimmer still has another cause.
_DRIFT = 1.2
# An edge is not air if its attenuation is over this fraction of the row's highest.
_EDGE_FRACTION, _LEAST_EDGE = 0.15, 0.03
# Air has no logarithm of its logarithm, so more than this fraction of a row is then repaired.
_MUCH_MENDED = 0.02


def judge_views(log: DamageLog, selection: ScanSelection, messages: Messages) -> None:
    """Warn of what is wrong with the views, or refuse a scan that holds nothing."""
    _judge_rows(log, selection, messages)
    if log.total("wrapped"):
        messages.note(WRAPPED)
    dim = dim_views(log, selection)
    if blank := sorted({*log.places("blank views"), *dim}):
        harm = "which falsifies the image; leave them out with `views=`"
        harm = "and are given no weight" if selection.options.iterates else harm
        messages.warn(
            f"{len(blank)} views ({listed(np.array(blank))}) are blank, wholly or in some rows, as "
            f"when the shutter is closed, {harm}"
        )
    # Views that hold only noise also have bad pixels and dense edges, which need no more words.
    if len(dim):
        return
    bands = band_profiles(log, selection.binned_shape[0])
    clearest = max(bands, key=lambda band: band.structure, default=None)
    pixels_of_row = len(selection.views) * len(selection.read_columns)
    is_much_mended = log.amounts("mended").max(initial=0) > _MUCH_MENDED * pixels_of_row
    if clearest and (cause := _wrong_kind(clearest, selection, is_much_mended)):
        messages.warn(cause)
        return
    _judge_pixels(log, selection, messages)
    if clearest and (cause := _wrong_air(bands, clearest, selection)):
        messages.warn(cause)


def _judge_rows(log: DamageLog, selection: ScanSelection, messages: Messages) -> None:
    if not len(dead := log.places("blank rows")):
        return
    # Journals of release 0.1.0 have the second name.
    if not (log.total("rows with values") or log.total("has values")):
        raise InputError(
            f"{selection.name} holds no usable values in rows {dead[0]}:{dead[-1] + 1}; "
            "check `values=`, `flats=` and `darks=`"
        )
    messages.warn(
        f"{len(dead)} rows ({listed(dead)}) have no usable pixel in any view, as in a gap of the "
        "detector, and are taken as air"
    )


def dim_views(log: DamageLog, selection: ScanSelection) -> np.ndarray:
    """The views in which even the brightest row is dark, and became so abruptly."""
    views, light = log.places("light"), log.amounts("light")
    if not len(views) or light.min() >= _DIM * light.max():
        return views[:0]
    by_angle = np.argsort(selection.angles[selection.views.searchsorted(views)], kind="stable")
    views, light = views[by_angle], light[by_angle]
    usual = np.sort(light)[int(0.95 * len(light))]
    # Line integrals in other units, such as pixels, say nothing of the light.
    if selection.options.values == "attenuation" and not 0.01 < usual < 2:
        return views[:0]
    is_dim = light < (_DIM_WITH_AIR if selection.air else _DIM) * usual
    changes = np.flatnonzero(is_dim[1:] != is_dim[:-1])
    before, after = light[changes], light[changes + 1]
    abrupt = np.flatnonzero(np.maximum(before, after) > _ABRUPT * np.minimum(before, after))
    # Change n parts run n of dim or bright views from run n + 1.
    runs = changes.searchsorted(np.arange(len(views)))
    return np.sort(views[is_dim & np.isin(runs, [abrupt, abrupt + 1])])


def _judge_pixels(log: DamageLog, selection: ScanSelection, messages: Messages) -> None:
    mended, marked, is_top = log.total("mended"), log.total("marked"), log.total("at top")
    # Among many other negative counts, -1 and -2 are just noise.
    if not is_top and marked < mended:
        mended, marked = mended + marked, 0
    if marked:
        value = "the largest value of their type" if is_top else "-1 or -2"
        is_narrow = is_top and selection.projections.dtype.itemsize <= 2
        messages.warn(
            f"{marked} pixels of the views hold {value}, a detector's mark for a gap or a "
            f"{'saturated' if is_narrow else 'bad'} pixel, and are interpolated"
        )
    if mended:
        is_light = selection.options.values != "attenuation"
        fault = "not finite or not above the dark" if is_light else "not finite"
        messages.warn(f"{mended} pixels of the views are {fault}, and are interpolated")


def _has_level_edges(band: Profile) -> bool:
    """Whether the edges have the shape of air, whatever their value."""
    return band.structure > 0 and abs(band.edge_slope) < 0.02 * band.contrast


def _is_inverted(band: Profile) -> bool:
    """Whether the sample is a dip between the edges, where it should be a rise."""
    depth = band.lighter_edge - band.trough
    return band.structure > 0 and band.peak - band.edge < 0.25 * depth and band.mean < band.edge


def _wrong_kind(band: Profile, selection: ScanSelection, is_much_mended: bool) -> str | None:
    """What the values seem to be, if that is not what they are said to be."""
    said, edge = selection.options.values, band.edge
    if said == "counts":
        return None
    is_air = _is_inverted(band) and _has_level_edges(band)
    # Air's attenuation is about 0, whose logarithm is very large or does not exist.
    is_twice = (is_much_mended and band.lighter_edge - band.mean > 0.05 * band.contrast > 0) or (
        is_air and (2 < edge < 20 or (said == "transmission" and edge > 2))
    )
    if is_twice and said == "transmission":
        return (
            "the values are near 0 at the edges and higher in the sample, so they look like "
            'attenuation, whose logarithm is now taken twice; give `values="attenuation"`'
        )
    if said == "transmission":
        if is_air and abs(edge) < math.log(_DRIFT) and band.mean < -_LEAST_EDGE:
            return "the sample is brighter than the air, so the transmission seems to be inverted"
        return None
    if _is_inverted(band) and band.trough >= 0 and abs(edge - 1) < (0.2 if is_air else 0.02):
        return (
            "the values are about 1 at the edges and lower in the sample, so they look like "
            'transmission, whose logarithm is missing; give `values="transmission"`'
        )
    if is_air and edge >= 20:
        return (
            f"the values are about {edge:.5g} at the edges and lower in the sample, so they look "
            'like counts, whose logarithm is missing; give `values="counts"` and `flats=`, or '
            f"`flat_value={edge:.5g}`"
        )
    if is_twice:
        return (
            "the values are highest at the edges and lowest in the sample, as when the logarithm "
            'was taken twice or has the wrong sign; `values="attenuation"` is for -log(I / I0)'
        )
    if is_air and abs(edge) < 0.2 * band.contrast:
        return (
            "the values are about 0 at the edges and negative in the sample, so the logarithm "
            'seems to have the wrong sign; `values="attenuation"` is for -log(I / I0)'
        )
    return None


def _wrong_air(bands: list[Profile], clearest: Profile, selection: ScanSelection) -> str | None:
    """Why the attenuation is not 0 beside the sample and positive within it, if it is not."""
    if selection.flats and _is_mirrored_by_flats(clearest):
        return (
            "parts of the views are much brighter than the flats, as when the flats show the "
            "sample; give flats of the empty beam with `flats=`"
        )
    lightest = sorted(band.lighter_edge for band in bands)[len(bands) // 2]
    if -lightest > max(math.log(_DRIFT), 0.03 * clearest.contrast) + clearest.edge_doubt:
        return _wrong_level(lightest, selection)
    # Of several bands, the noisiest strays further than one alone.
    doubts = 1 if len(bands) == 1 else 2
    thick = [
        band
        for band in bands
        if band.edge > max(_EDGE_FRACTION * band.peak, _LEAST_EDGE) + doubts * band.edge_doubt
    ]
    if not thick:
        return None
    edge = max(band.edge for band in thick)
    is_even = clearest.edge - clearest.lighter_edge < 0.05 * clearest.contrast
    is_air = clearest in thick and is_even and _has_level_edges(clearest)
    if is_air and clearest.edge > math.log(_DRIFT):
        return _wrong_level(clearest.edge, selection)
    is_one_sided = clearest.edge - clearest.lighter_edge > 0.5 * clearest.peak
    cause = "the sample is wider than the view"
    if is_air:
        cause = "they are level, as when the beam has faded, which `air_columns=` corrects"
    elif clearest.contrast < 0.2 * clearest.edge:
        cause = "nor is the middle denser, so the sample fills the view or the flats are too bright"
    elif _is_inverted(clearest) and selection.options.values != "counts":
        cause = "they are denser than the middle; unless the sample is hollow, check `values=`"
    elif is_one_sided and not is_full_turn(selection.angles):
        cause += " on one side, and an offset scan needs 360 degrees"
    return (
        f"the detector's edges are not air (attenuation up to {edge:.3g}), so values are not "
        f"quantitative: {cause}"
    )


def _is_mirrored_by_flats(band: Profile) -> bool:
    """A sample in the flats leaves its negative in each view, which cancels its mass."""
    depth = min(band.lighter_edge, 0) - band.trough
    is_deep = band.structure > 0 and depth > max(0.05, 0.3 * band.contrast)
    return (
        is_deep
        and band.mean - band.lighter_edge < 0.25 * band.contrast
        and (abs(band.lighter_edge) < math.log(_DRIFT) or _has_level_edges(band))
    )


def _wrong_level(air: float, selection: ScanSelection) -> str:
    """The cause of an attenuation `air` in the air."""
    options, light = selection.options, math.exp(min(-air, 100))
    if options.values == "attenuation":
        return (
            f"the attenuation beside the sample is {air:.3g}, not 0, so the counts were divided "
            "by the wrong flat or by none; `air_columns=` corrects it"
        )
    if options.values == "transmission":
        cause = "another scale, such as percent" if light > 1 else "flats that were too bright"
        return (
            f"the detector's edges have a transmission of {light:.5g}, not 1, which suggests "
            f'{cause}; give `values="counts"` and `flat_value={light:.5g}`'
        )
    relation = f"the views are {'brighter' if light > 1 else 'dimmer'} than"
    if not selection.flats:
        return f"{relation} `flat_value=` ({light:.3g} times as bright in air); check its scale"
    return (
        f"the detector's edges show that {relation} the flats ({light:.3g} times as bright), so "
        "their exposure or beam current differs; `air_columns=` corrects it"
    )
