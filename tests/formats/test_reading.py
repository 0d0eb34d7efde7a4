"""Files as other programs write them, built here without our writers."""

import gzip
import io
import json
import struct
import time
import zipfile

import numpy as np
import pytest
import torch
import zstandard
from PIL import Image
from plyfile import PlyData, PlyElement

from aa_gaussians import Gaussians, Method
from aa_gaussians.formats import SplatFileError

COUNT = 20


def columns(degree=1):
    rng = np.random.default_rng(degree)
    names = ["x", "y", "z", "nx", "ny", "nz", "f_dc_0", "f_dc_1", "f_dc_2"]
    names += [f"f_rest_{i}" for i in range(3 * ((degree + 1) ** 2 - 1))]
    names += ["opacity", "scale_0", "scale_1", "scale_2", "rot_0", "rot_1", "rot_2", "rot_3"]
    return {name: rng.normal(size=COUNT).astype("f4") for name in names}


def ply(values, **options):
    rows = np.rec.fromarrays(list(values.values()), names=list(values))
    stream = io.BytesIO()
    PlyData([PlyElement.describe(rows, "vertex")], **options).write(stream)
    return stream.getvalue()


def spz(version=3, count=1):
    """One Gaussian at (1, -2, 0.5), turned a quarter about x, with degree 1."""
    positions = b"".join(n.to_bytes(3, "little", signed=True) for n in (4096, -8192, 2048))
    rotation = bytes([218, 128, 128]) if version == 2 else struct.pack("<I", 3 << 30 | 511 << 20)
    sections = [positions, b"\x33", bytes([166, 128, 89]), bytes([160, 144, 176]), rotation]
    sections.append(bytes([128, 128, 128, 192, 128, 128, 128, 128, 64]))
    header = struct.pack("<4sIIBBBB", b"NGSP", version, count, 1, 12, 1, 6 * (version == 4))
    if version < 4:
        return gzip.compress(header + b"".join(sections), mtime=0)
    packed = [zstandard.compress(section) for section in sections]
    table = [struct.pack("<QQ", len(p), len(s)) for p, s in zip(packed, sections, strict=True)]
    return b"".join([header, struct.pack("<I12x", 32), *table, *packed])


def sog_files(version=2, count=3):
    def image(texel, width=2):
        stream = io.BytesIO()
        Image.new("RGBA", (width, 2), texel).save(stream, "WEBP", lossless=True, exact=True)
        return stream.getvalue()

    ramp = (
        {"codebook": np.linspace(-1, 1, 256).tolist()} if version > 1 else {"mins": -1, "maxs": 1}
    )
    meta = {
        "means": {"mins": [-1] * 3, "maxs": [1] * 3, "files": ["low.webp", "high.webp"]},
        "quats": {"files": ["quats.webp"]},
        "scales": {**ramp, "files": ["scales.webp"]},
        "sh0": {**ramp, "files": ["sh0.webp"]},
        "shN": {**ramp, "bands": 1, "files": ["palette.webp", "labels.webp"]},
    }
    if version == 1:
        meta["means"]["shape"] = [count, 3]
    else:
        meta |= {"version": version, "count": count}
    return {
        "meta.json": json.dumps(meta).encode(),
        "low.webp": image((0, 255, 0, 255)),
        "high.webp": image((0, 255, 128, 255)),
        "quats.webp": image((128, 128, 128, 252)),
        "scales.webp": image((0, 255, 0, 255)),
        "sh0.webp": image((255, 0, 255, 51)),
        "palette.webp": image((0, 0, 255, 255), 192),
        "labels.webp": image((70, 0, 0, 255)),
    }


def zipped(files, prefix=""):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(prefix + name), data)
    return stream.getvalue()


def compressed_ply():
    axes = ["x", "y", "z", "scale_x", "scale_y", "scale_z"]
    chunk = np.ones(1, [(f"{end}_{axis}", "f4") for end in ("min", "max") for axis in axes])
    words = ["position", "rotation", "scale", "color"]
    vertex = np.ones(4, [(f"packed_{word}", "u4") for word in words])
    sh = np.ones(4, [(f"f_rest_{i}", "u1") for i in range(9)])
    stream = io.BytesIO()
    elements = {"chunk": chunk, "vertex": vertex, "sh": sh}
    PlyData([PlyElement.describe(rows, name) for name, rows in elements.items()]).write(stream)
    return stream.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "scene.bin").write_bytes(data)
        return Gaussians.load(str(tmp_path / "scene.bin"))

    return load


@pytest.mark.parametrize("degree", range(4))
def test_ply_values_are_activated_and_sh_is_stored_by_channel(load, degree):
    values = columns(degree)
    scene = load(ply(values))
    scene.validate()
    rest = (degree + 1) ** 2 - 1
    assert scene.sh.shape == (COUNT, rest + 1, 3)
    assert scene.sampling_rates is None and scene.method is None
    np.testing.assert_array_equal(scene.means[:, 1], values["y"])
    np.testing.assert_array_equal(scene.quats[:, 3], values["rot_3"])
    np.testing.assert_allclose(scene.scales[:, 2], np.exp(values["scale_2"]), rtol=1e-6)
    np.testing.assert_allclose(scene.opacities, 1 / (1 + np.exp(-values["opacity"])), rtol=1e-6)
    np.testing.assert_array_equal(scene.sh[:, 0, 2], values["f_dc_2"])
    for k in range(rest):
        np.testing.assert_array_equal(scene.sh[:, k + 1, 1], values[f"f_rest_{rest + k}"])


def with_header(old, new):
    return lambda values: ply(values).replace(old, new, 1)


def with_crlf(values):
    header, body = ply(values).split(b"end_header\n")
    return header.replace(b"\n", b"\r\n") + b"end_header\r\n" + body


FACES = b"element face 0\nproperty list uchar int vertex_indices\nend_header"
VARIANTS = {
    "alphabetical": lambda values: ply(dict(sorted(values.items()))),
    "no normals": lambda values: ply({k: v for k, v in values.items() if k[0] != "n"}),
    "NaN normals": lambda values: ply(values | {"nx": np.full(COUNT, np.nan, "f4")}),
    "doubles": lambda values: ply({k: v.astype("f8") for k, v in values.items()}),
    "big endian": lambda values: ply(values, byte_order=">"),
    "text": lambda values: ply(values, text=True),
    "text with CRLF": lambda values: ply(values, text=True).replace(b"\n", b"\r\n"),
    "extra colours": lambda values: ply({"red": np.ones(COUNT, "u1")} | values),
    "CRLF header": with_crlf,
    "accented comment": with_header(b"element", "comment scène\nelement".encode()),
    "empty faces": with_header(b"end_header", FACES),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_ply_variants_read_as_the_plain_file(load, variant):
    plain, varied = load(ply(columns(3))), load(VARIANTS[variant](columns(3)))
    for name, tensor in plain.tensors().items():
        assert torch.equal(getattr(varied, name), tensor), name


@pytest.mark.parametrize(
    ("comment", "method"),
    [
        ("SplatRenderMode: mip", Method("mip")),
        ("SplatRenderMode: default", Method("classic")),
        ("antialiased 1", Method("mip")),
        ("postshot.anti_aliasing=1", Method("mip")),
        ("Vertical Axis: z", None),
    ],
)
def test_other_programs_markers(load, comment, method):
    assert load(ply(columns(), comments=[comment])).method == method


def test_filter_3d_gives_the_authors_fused_values(load):
    width = np.linspace(0, 1, COUNT, dtype="f4")
    values = columns()
    scene = load(ply(values | {"filter_3D": width}))
    assert scene.method == Method("mip")
    fused = np.sqrt(np.exp(2 * values["scale_0"]) + width**2)
    np.testing.assert_allclose(scene.baked().scales[:, 0], fused, rtol=1e-5)


def test_an_infinite_logit_is_full_opacity(load):
    scene = load(ply(columns() | {"opacity": np.full(COUNT, np.inf, "f4")}))
    assert (scene.opacities == 1).all()


@pytest.mark.parametrize("version", [2, 3, 4])
def test_spz(load, version):
    scene = load(spz(version))
    assert scene.method == Method("mip")
    assert scene.means.tolist() == [[1, -2, 0.5]]
    np.testing.assert_allclose(scene.quats, [[0.707, 0.707, 0, 0]], atol=0.01)
    np.testing.assert_allclose(scene.scales.log(), [[0, -1, 1]], atol=1e-6)
    np.testing.assert_allclose(scene.opacities, [0.2])
    expected = [[1, 0, -1], [0, 0, 0], [0.5, 0, 0], [0, 0, -0.5]]
    np.testing.assert_allclose(scene.sh[0], expected, atol=0.02)


@pytest.mark.parametrize(("version", "opacity"), [(1, 0.3543), (2, 0.2), (3, 0.0625)])
def test_sog_as_folder_meta_and_archive(load, tmp_path, version, opacity):
    files = sog_files(version)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    scenes = [Gaussians.load(tmp_path), Gaussians.load(tmp_path / "meta.json")]
    for scene in [*scenes, load(zipped(files)), load(zipped(files, "scene/"))]:
        assert len(scene) == 3
        np.testing.assert_allclose(scene.means[2], [1 - np.e, np.e - 1, 0], atol=1e-4)
        np.testing.assert_allclose(scene.quats[2], [1, 0, 0, 0], atol=0.01)
        np.testing.assert_allclose(scene.scales[2].log(), [-1, 1, -1], atol=1e-6)
        np.testing.assert_allclose(scene.opacities[2], opacity, atol=1e-4)
        np.testing.assert_allclose(scene.sh[2], [[1, -1, 1]] + [[-1, -1, 1]] * 3)


def test_real_files(shared):
    playbot = Gaussians.load(shared / "data/splats/playbot")
    assert playbot.sh.shape == (500_000, 9, 3)
    assert Gaussians.load(shared / "data/splats/donut.ply").sh.shape == (45_624, 1, 3)


def spoiled(name, value):
    values = columns() | {"filter_3D": np.ones(COUNT, "f4")}
    values[name][7] = value
    return ply(values)


def outside_sog():
    files = sog_files()
    return zipped(files | {"meta.json": files["meta.json"].replace(b"low.webp", b"../low.webp")})


BAD = {
    "empty": (b"", "empty"),
    "a picture": (b"\x89PNG....", "not a PLY, SPZ or SOG"),
    "cut header": (ply(columns())[:100], "truncated"),
    "cut PLY": (ply(columns())[:-1], "truncated.*claims 20 .* holds 19"),
    "cut text": (ply(columns(), text=True)[:-900], "truncated"),
    "cut SPZ": (spz()[:-9], "truncated"),
    "cut SPZ 4": (spz(4)[:-5], "truncated"),
    "cut SOG": (zipped(sog_files())[:-30], "truncated"),
    "cut image": (zipped(sog_files() | {"sh0.webp": b"RIFF"}), "sh0.webp is truncated"),
    "points": (ply({k: np.zeros(3, "f4") for k in "xyz"}), "point cloud.*opacity"),
    "billion": (ply(columns()).replace(b"vertex 20", b"vertex 1000000000"), "1,000,000,000"),
    "many in text": (ply(columns(), text=True).replace(b"x 20", b"x 90000000"), "90,000,000"),
    "billion SPZ": (spz(count=10**9), "1,000,000,000"),
    "many in SPZ": (spz(count=9 * 10**7), "truncated.*90,000,000"),
    "many in SOG": (zipped(sog_files(count=9 * 10**7)), "90,000,000.*holds 4"),
    "NaN": (spoiled("y", np.nan), "non-finite.*means.*index 7"),
    "NaN opacity": (spoiled("opacity", np.nan), "non-finite.*opacities"),
    "infinite scale": (spoiled("scale_1", np.inf), "non-finite.*scales"),
    "infinite SH": (spoiled("f_rest_4", -np.inf), "non-finite.*sh"),
    "infinite filter": (spoiled("filter_3D", np.inf), "non-finite.*sampling_rates"),
    "odd SH": (ply(columns() | {"f_rest_9": np.zeros(COUNT, "f4")}), "10 f_rest"),
    "new SPZ": (spz(9), "version 9"),
    "outside": (outside_sog(), "outside its own folder"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_refused_quickly_by_name_and_cause(load, case):
    data, cause = BAD[case]
    start = time.process_time()
    with pytest.raises(SplatFileError, match=f"scene.bin: .*{cause}"):
        load(data)
    assert time.process_time() - start < 1


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(min(len(data), rng.choice([40, 700, len(data)])) or 1))
        words = [
            b"-1",
            b"9" * 12,
            b"null",
            b"[]",
            b"\n",
            b" list uchar ",
            b"\xff" * 4,
            b"1e999",
            b"",
        ]
        match rng.integers(5):
            case 0 | 1:
                data[at : at + 1] = rng.bytes(1)
            case 2 | 3:
                data[at : at + rng.integers(6)] = words[rng.integers(len(words))]
            case _:
                del data[at:]
    return bytes(data)


def mutated_meta(rng):
    files = sog_files(int(rng.integers(1, 4)))
    holder = meta = json.loads(files["meta.json"])
    key = rng.choice(list(holder))
    if isinstance(holder[key], dict) and rng.random() < 0.8:
        holder = holder[key]
        key = rng.choice(list(holder))
    values = [None, -1, 0, 2.5, 10**400, "x", [], {}, [[1, 2]], [None] * 256, ["meta.json"], True]
    holder[key] = values[rng.integers(len(values))]
    return zipped(files | {"meta.json": json.dumps(meta).encode()})


def mutating(data):
    return lambda rng: mutated(data, rng)


FUZZED = {
    "ply": mutating(ply(columns(), comments=['aa-gaussians method {"name": "aaa"}'])),
    "text ply": mutating(ply(columns(0), text=True)),
    "compressed ply": mutating(compressed_ply()),
    "spz": mutating(spz()),
    "inside spz": lambda rng: gzip.compress(mutated(gzip.decompress(spz()), rng)),
    "spz 4": mutating(spz(4)),
    "sog": mutating(zipped(sog_files())),
    "sog meta": mutated_meta,
}


@pytest.mark.parametrize("kind", FUZZED)
def test_fuzzed_files_give_a_valid_scene_or_our_error(load, kind):
    rng, refused, rounds = np.random.default_rng(0), 0, 400
    for _ in range(rounds):
        data, start = FUZZED[kind](rng), time.process_time()
        try:
            load(data).validate()
        except SplatFileError:
            refused += 1
        assert time.process_time() - start < 1
    assert 0 < refused < rounds
