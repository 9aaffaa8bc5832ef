"""Writers of instruments' files, from their published layouts. They use nothing of ours."""

import struct

import numpy as np

END, FREE, TABLE, MORE_TABLES = 0xFFFFFFFE, 0xFFFFFFFF, 0xFFFFFFFD, 0xFFFFFFFC
_SMALL, _SMALL_SECTOR = 4096, 64


def _directory(names):
    """Entries as [name, kind, left, right, child, path], with a balanced tree in each folder."""
    entries = [["Root Entry", 5, FREE, FREE, FREE, ""]]

    def tree(folder, members):
        if not members:
            return FREE
        middle, number = len(members) // 2, len(entries)
        path = folder + members[middle]
        entries.append(entry := [members[middle], 2 if path in names else 1, 0, 0, FREE, path])
        entry[2:4] = tree(folder, members[:middle]), tree(folder, members[middle + 1 :])
        entry[4] = FREE if path in names else inside(path + "/")
        return number

    def inside(folder):
        members = {name[len(folder) :].split("/")[0] for name in names if name.startswith(folder)}
        return tree(folder, sorted(members, key=lambda name: (len(name), name.upper())))

    entries[0][4] = inside("")
    return entries


def write_compound(path, streams, sector=4096, longest_run=None, relink=None):
    """An OLE compound file. With `longest_run`, runs of up to so many sectors are shuffled.

    `relink(table, chains)` may damage the table of sectors before it is written.
    """
    small, small_table, starts = bytearray(), [], {}
    for name, data in streams.items():
        if 0 < len(data) < _SMALL:
            starts[name], count = len(small_table), -(-len(data) // _SMALL_SECTOR)
            small_table += [*range(starts[name] + 1, starts[name] + count), END]
            small += data.ljust(count * _SMALL_SECTOR, b"\0")
    entries = _directory(streams)
    large = {"directory": bytes(128 * len(entries))}
    large |= {"small table": np.array(small_table, "<u4").tobytes(), "": bytes(small)}
    large |= {name: data for name, data in streams.items() if len(data) >= _SMALL}
    counts = [-(-len(data) // sector) for data in large.values()]
    tables = sum(counts) // (sector // 4 - 2) + 1
    more = max(-(-(tables - 109) // (sector // 4 - 1)), 0)
    places, random = np.arange(sum(counts)) + tables + more, np.random.default_rng(0)
    if longest_run:
        runs = np.split(places, np.cumsum(random.integers(1, longest_run + 1, len(places))))
        places = np.concatenate([runs[n] for n in random.permutation(len(runs))])
    chains = dict(zip(large, np.split(places, np.cumsum(counts)), strict=False))
    table = np.full(tables * sector // 4, FREE, "<u4")
    table[:tables], table[tables : tables + more] = TABLE, MORE_TABLES
    for name, chain in chains.items():
        table[chain], starts[name] = [*chain[1:], END], chain[0]
    if relink:
        relink(table, chains)

    large["directory"] = b""
    for name, *links, place in entries:
        text, size = name.encode("utf-16-le"), len(streams.get(place, b"" if place else small))
        fields = text, len(text) + 2, links[0], 1, *links[1:], starts.get(place, END), size
        large["directory"] += struct.pack("<64sHBBIII36xIQ", *fields)
    sectors = np.zeros((1 + tables + more + len(places), sector), np.uint8)
    sectors[1 : 1 + tables] = table.view(np.uint8).reshape(tables, sector)
    listed = np.full(109 + more * (sector // 4 - 1), FREE, "<u4")
    listed[:tables] = np.arange(tables)
    for n, part in enumerate(listed[109:].reshape(more, sector // 4 - 1)):
        following = tables + n + 1 if n + 1 < more else END
        sectors[1 + tables + n] = np.append(part, following).astype("<u4").view(np.uint8)
    for name, chain in chains.items():
        padded = large[name].ljust(len(chain) * sector, b"\0")
        sectors[1 + chain] = np.frombuffer(padded, np.uint8).reshape(-1, sector)
    is_large = sector == 4096
    header = bytes.fromhex("d0cf11e0a1b11ae1") + struct.pack(
        "<16x5H6x9I",
        *(0x3E, 3 + is_large, 0xFFFE, 12 if is_large else 9, 6, counts[0] * is_large, tables),
        *(starts["directory"], 0, _SMALL, starts["small table"], counts[1]),
        *(tables if more else END, more),
    )
    sectors[0, :512] = np.frombuffer(header + listed[:109].tobytes(), np.uint8)
    sectors.tofile(path)
    return path


def write_txrm(path, frames, fields=None, **storage):
    """`fields` are more streams, or None to omit one. Lists and floats become float32."""
    count, rows, columns = frames.shape
    sizes = {"NoOfImages": count, "ImagesTaken": count, "ImageHeight": rows, "ImageWidth": columns}
    values = {f"ImageInfo/{name}": size for name, size in sizes.items()}
    values["ImageInfo/DataType"] = 5 if frames.dtype == np.uint16 else 10
    for n, frame in enumerate(frames):
        values[f"ImageData{n // 100 + 1}/Image{n + 1}"] = frame.tobytes()
    streams = {
        name: each
        if type(each) is bytes
        else np.array(each, "<i4" if type(each) is int else "<f4").tobytes()
        for name, each in (values | (fields or {})).items()
        if each is not None
    }
    return write_compound(path, streams, **storage)


def write_fits(path, pixels, **cards):
    """One image, with its pixels as given. uint16 is stored in the standard's way, with BZERO."""
    if pixels.dtype.kind == "u" and pixels.itemsize > 1:
        zero = cards["BZERO"] = 2 ** (8 * pixels.itemsize - 1)
        pixels = (pixels.astype(object) - zero).astype(f"i{pixels.itemsize}")
    bits = 8 * pixels.itemsize * (-1 if pixels.dtype.kind == "f" else 1)
    sizes = {f"NAXIS{n}": size for n, size in enumerate(pixels.shape[::-1], 1)}
    cards = {"SIMPLE": "T", "BITPIX": bits, "NAXIS": pixels.ndim, **sizes, **cards}
    text = "".join(f"{key:<8}= {value:>20}".ljust(80) for key, value in cards.items()) + "END"
    parts = (text.encode(), b" "), (pixels.astype(pixels.dtype.newbyteorder(">")).tobytes(), b"\0")
    path.write_bytes(b"".join(part + pad * (-len(part) % 2880) for part, pad in parts))
    return path


def edf_block(pixels, padding=0, **fields):
    kinds = {"u2": "UnsignedShort", "f4": "FloatValue", "i4": "SignedInteger"}
    fields = {
        "HeaderID": "EH:000001:000000:000000",
        "ByteOrder": "HighByteFirst" if pixels.dtype.byteorder == ">" else "LowByteFirst",
        "DataType": kinds[pixels.dtype.str[1:]],
        "Dim_1": pixels.shape[1],
        "Dim_2": pixels.shape[0],
        "Size": pixels.nbytes + padding,
        **fields,
    }
    text = "{\n" + "".join(f"{key} = {value} ;\n" for key, value in fields.items())
    header = text + " " * (-(len(text) + 2) % 512) + "}\n"
    return header.encode() + pixels.tobytes() + bytes(padding)
