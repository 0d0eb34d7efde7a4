"""Files as other programs write them, built here without our writers."""

import base64
import gzip
import io
import json
import struct
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest
import torch
import zstandard
from PIL import Image
from plyfile import PlyData, PlyElement

from aa_gaussians import Camera, Gaussians, Method, formats, render
from aa_gaussians.formats import SplatFileError, SplatFileWarning
from aa_gaussians.formats.ply import read_vertices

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


def spz(version=3, count=1, system=None):
    """One Gaussian at (1, -2, 0.5), turned a quarter about x, with degree 1."""
    positions = b"".join(n.to_bytes(3, "little", signed=True) for n in (4096, -8192, 2048))
    rotation = bytes([218, 128, 128]) if version == 2 else struct.pack("<I", 3 << 30 | 511 << 20)
    sections = [positions, b"\x33", bytes([166, 128, 89]), bytes([160, 144, 176]), rotation]
    sections.append(bytes([128, 128, 128, 192, 128, 128, 128, 128, 64]))
    # An extension that nobody knows, then the coordinate system.
    extensions = b"" if system is None else struct.pack("<IIxIII", 7, 1, 0xADBE0003, 4, system)
    flags = 3 if extensions else 1
    header = struct.pack("<4sIIBBBB", b"NGSP", version, count, 1, 12, flags, 6 * (version == 4))
    if version < 4:
        return gzip.compress(header + b"".join(sections) + extensions, mtime=0)
    packed = [zstandard.compress(section) for section in sections]
    table = [struct.pack("<QQ", len(p), len(s)) for p, s in zip(packed, sections, strict=True)]
    place = struct.pack("<I12x", 32 + len(extensions))
    return b"".join([header, place, extensions, *table, *packed])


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


def streamed_files(**changes):
    """Two chunks at level 0, one at level 1, and an environment with no higher SH."""
    leaves = [
        {"lods": {"0": {"file": 0, "offset": 0, "count": 3}}},
        {"lods": {str(n): {"file": n + 1, "offset": 0, "count": 2 - n} for n in (0, 1)}},
    ]
    index = {
        "lodLevels": 2,
        "filenames": ["a/meta.json", "b/meta.json", "c/meta.json"],
        "environment": "env/meta.json",
        "model": "antialiased",
        "tree": {"children": leaves},
    }
    files = {"lod-meta.json": json.dumps(index | changes).encode()}
    for folder, count in {"a": 3, "b": 2, "c": 1, "env": 4}.items():
        files |= {f"{folder}/{name}": data for name, data in sog_files(2, count).items()}
    files["env/meta.json"] = files["env/meta.json"].replace(b'"shN"', b'"unused"')
    return files


def gltf_document():
    """One Gaussian at (1, 2, 3), in an interleaved buffer with normalised integers."""
    data = struct.pack("<3f4h3fB3x", 1, 2, 3, 0, 0, 0, 32767, 0.1, 0.2, 0.3, 51)
    data += struct.pack("<12f", 1, 0, -1, 0, 0, 0, 0, 0, 0, 0.5, 0.5, 0.5)
    sh = ["SH_DEGREE_0_COEF_0", *(f"SH_DEGREE_1_COEF_{n}" for n in range(3))]
    names = [f"KHR_gaussian_splatting:{name}" for name in ("ROTATION", "SCALE", "OPACITY", *sh)]
    layout = [(0, 5126, "VEC3"), (12, 5122, "VEC4"), (20, 5126, "VEC3"), (32, 5121, "SCALAR")]
    layout += [(36 + 12 * n, 5126, "VEC3") for n in range(4)]
    splats = {
        "attributes": {name: n for n, name in enumerate(["POSITION", *names])},
        "mode": 0,
        "extensions": {"KHR_gaussian_splatting": {"kernel": "ellipse"}},
    }
    return {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}, splats]}],
        "accessors": [
            {"bufferView": 0, "byteOffset": at, "componentType": number, "type": kind, "count": 1}
            | {"normalized": number != 5126}
            for at, number, kind in layout
        ],
        "bufferViews": [{"buffer": 0, "byteLength": len(data), "byteStride": len(data)}],
        "buffers": [{"byteLength": len(data), "uri": "data:," + base64.b64encode(data).decode()}],
    }


def glb(**changes):
    document = gltf_document() | changes
    data = base64.b64decode(document["buffers"][0].pop("uri").partition(",")[2])
    text = json.dumps(document).encode()
    chunks = struct.pack("<I4s", len(text), b"JSON") + text
    chunks += struct.pack("<I4s", len(data), b"BIN") + data
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks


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


@pytest.mark.parametrize(
    ("name", "variance", "method"),
    [
        ("mip", 0.2, Method("mip")),
        ("aaa", 0.3, Method("aaa")),
        ("analytic", 0.2, Method("analytic", filter_3d=False)),
        (Method("analytic"), 0.2, Method("analytic")),
    ],
)
def test_the_authors_files_give_their_image_once_the_method_is_named(
    tmp_path, name, variance, method
):
    values = columns()
    values |= {f"scale_{i}": values[f"scale_{i}"] - 3 for i in range(3)}
    rates = np.linspace(5, 10, COUNT, dtype="f4")
    (tmp_path / "plain.ply").write_bytes(ply(values))
    (tmp_path / "theirs.ply").write_bytes(ply(values | {"filter_3D": variance**0.5 / rates}))
    trained = Gaussians.load(tmp_path / "plain.ply")
    trained.sampling_rates = torch.from_numpy(rates)
    camera = Camera.look_at((0, 0, -5), (0, 0, 0), (0, -1, 0), focal=80, width=64, height=64)
    expected = render(trained, camera, method).rgb
    theirs = Gaussians.load(tmp_path / "theirs.ply")
    formats.save(theirs, tmp_path / "copy.ply")  # which must not settle the guess
    images = [
        render(theirs, camera, name),
        render(formats.load(tmp_path / "copy.ply", name), camera),
    ]
    for image in images:
        torch.testing.assert_close(image.rgb, expected, atol=1e-4, rtol=0)


def test_an_aaa_file_of_the_first_release_keeps_its_rates(load):
    values = columns() | {"filter_3D": np.full(COUNT, 0.2**0.5 / 50, "f4")}
    scene = load(ply(values, comments=['aa-gaussians method {"name": "aaa"}']))
    np.testing.assert_allclose(scene.named("aaa").sampling_rates, 50, rtol=1e-6)


@pytest.mark.parametrize(
    ("comment", "up"),
    [
        ("Vertical Axis: z", (0, 0, 1)),
        ("Vertical axis: y", (0, -1, 0)),
        ("Vertical axis: x", (1, 0, 0)),
        ("Vertical axis: 0 -0.6 0.8", (0, -0.6, -0.8)),  # Brush's z is negated
        ("vertical axis: [-6e-1, -0.8, 0]", (-0.6, -0.8, 0)),
        ("Vertical axis: 0 0 0", None),
        ("Vertical axis: unknown", None),
        ("aa-gaussians up 0.000000 -0.600000 0.800000", (0, -0.6, 0.8)),
    ],
)
def test_up_as_ply_headers_give_it(load, comment, up):
    assert load(ply(columns(), comments=[comment])).up == (up and pytest.approx(up))


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize(
    ("system", "up", "x"),
    [(None, (0, 1, 0), 1), (6, (0, -1, 0), 1), (12, (0, 0, 1), 1), (8, (0, 1, 0), -1)],
    ids=["RUB by default", "RDF", "RFU", "RUF is left-handed"],
)
def test_up_as_another_programs_spz_gives_it(load, version, system, up, x):
    scene = load(spz(version, system=system))
    assert scene.up == up and scene.means.tolist() == [[x, -2, 0.5]]


def test_2dgs_files_give_flat_gaussians(load):
    values = columns()
    files = sog_files()
    meta = json.dumps(json.loads(files["meta.json"]) | {"model": "2dgs"}).encode()
    two_scales = load(ply({k: v for k, v in values.items() if k != "scale_2"}))
    np.testing.assert_allclose(two_scales.scales[:, 1], np.exp(values["scale_1"]), rtol=1e-6)
    marked = load(ply(values, comments=["SplatRenderMode: 2dgs"]))
    for scene in (two_scales, marked, load(zipped(files | {"meta.json": meta}))):
        thickness = scene.scales[:, 2] / scene.scales[:, :2].amin(dim=1)
        assert ((thickness > 0) & (thickness < 0.01)).all() and scene.method == Method("classic")


@pytest.mark.parametrize("text", [False, True])
def test_the_vertices_of_a_mesh_are_read_without_its_faces(tmp_path, text):
    values = {axis: columns()[axis] for axis in "xyz"}
    header = FACES.replace(b"face 0", b"face 7")
    (tmp_path / "a.ply").write_bytes(ply(values, text=text).replace(b"end_header", header))
    np.testing.assert_array_equal(read_vertices(tmp_path / "a.ply")["z"], values["z"])


def test_one_scale_gives_spheres(load):
    values = {k: v for k, v in columns().items() if k not in ("scale_1", "scale_2")}
    expected = np.exp(values["scale_0"])[:, None].repeat(3, axis=1)
    np.testing.assert_allclose(load(ply(values)).scales, expected, rtol=1e-6)


def test_opacities_over_one_are_counted(load):
    values = columns() | {"opacity_linear": np.linspace(0.01, 1.15, COUNT, dtype="f4")}
    with pytest.warns(SplatFileWarning, match="opacities of 3 "):
        assert load(ply(values)).opacities.max() == 1


def test_an_infinite_logit_is_full_opacity(load):
    scene = load(ply(columns() | {"opacity": np.full(COUNT, np.inf, "f4")}))
    assert (scene.opacities == 1).all()


@pytest.mark.parametrize(
    "data",
    [
        spz(2),
        spz(3),
        spz(4),
        gzip.decompress(spz(2)),
        gzip.decompress(spz(3)),
        gzip.compress(spz(4)),
    ],
    ids=["2", "3", "4", "2 unpacked", "3 unpacked", "4 gzipped"],
)
def test_spz(load, data):
    scene = load(data)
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


def test_streamed_sog_by_level_as_index_folder_and_archive(load, tmp_path):
    for name, data in streamed_files().items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    scenes = [Gaussians.load(tmp_path), Gaussians.load(tmp_path / "lod-meta.json")]
    for scene in [*scenes, load(zipped(streamed_files(), "scene/"))]:
        assert scene.sh.shape == (3 + 2 + 4, 4, 3) and scene.method == Method("mip")
        assert scene.sh[:5, 1:].all() and not scene.sh[5:, 1:].any()
    assert len(formats.load(tmp_path, level=1)) == 1 + 4
    with pytest.raises(SplatFileError, match="levels 0 to 1"):
        formats.load(tmp_path, level=2)


def test_a_streamed_sog_gives_only_the_rows_that_its_level_lists(load):
    def listing(offset, count):
        return zipped(
            streamed_files(
                environment=None, tree={"lods": {"0": dict(file=0, offset=offset, count=count)}}
            )
        )

    assert len(load(listing(1, 2))) == 2
    with pytest.raises(SplatFileError, match=r"lists 4 Gaussians in a/meta\.json, which has 3"):
        load(listing(2, 2))


def test_gltf_as_binary_embedded_and_with_its_buffer_beside_it(load, tmp_path):
    document = gltf_document()
    embedded = json.dumps(document).encode()
    (tmp_path / "a b.bin").write_bytes(base64.b64decode(document["buffers"][0]["uri"][6:]))
    document["buffers"][0]["uri"] = "a%20b.bin"
    for scene in (load(glb()), load(embedded), load(json.dumps(document).encode())):
        assert scene.up == (0, -1, 0) and scene.means.tolist() == [[-1, -2, 3]]
        np.testing.assert_allclose(scene.quats.abs(), [[0, 0, 0, 1]], atol=1e-6)
        np.testing.assert_allclose(scene.scales, [[0.1, 0.2, 0.3]])
        np.testing.assert_allclose(scene.opacities, [0.2])
        expected = [[1, 0, -1], [0, 0, 0], [0, 0, 0], [-0.5] * 3]
        np.testing.assert_allclose(scene.sh[0], expected, atol=1e-6)


def test_gltf_nodes_place_their_gaussians(load):
    quarter_about_z = [0, 0, 0.5**0.5, 0.5**0.5]
    nodes = [
        {"children": [1, 2], "matrix": [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 10, 1]},
        {"mesh": 0},
        {"mesh": 0, "rotation": quarter_about_z, "scale": [2, 2, 2], "translation": [1, 0, 0]},
    ]
    scene = load(glb(nodes=nodes))
    np.testing.assert_allclose(scene.means, [[-1, -2, 13], [3, -2, 16]], atol=1e-6)
    np.testing.assert_allclose(scene.scales[1], [0.2, 0.4, 0.6], rtol=1e-6)
    np.testing.assert_allclose(scene.quats[1].abs(), [0.5**0.5, 0, 0, 0.5**0.5], atol=1e-6)
    np.testing.assert_allclose(scene.sh[1, 1:, 0], [-0.5, 0, 0], atol=1e-6)  # x has become y


def test_real_files(shared):
    playbot = Gaussians.load(shared / "data/splats/playbot")
    assert playbot.sh.shape == (500_000, 9, 3)
    assert Gaussians.load(shared / "data/splats/donut.ply").sh.shape == (45_624, 1, 3)


def spoiled(name, value, rows=7):
    values = columns() | {"filter_3D": np.ones(COUNT, "f4")}
    values[name][rows] = value
    return ply(values)


@pytest.mark.parametrize(
    ("column", "value", "field"),
    [
        ("y", np.nan, "means"),
        ("opacity", np.nan, "opacities"),
        ("scale_1", np.inf, "scales"),
        ("scale_1", 200, "scales"),
        ("f_rest_4", -np.inf, "sh"),
        ("filter_3D", np.inf, "sampling_rates"),
    ],
)
def test_a_non_finite_gaussian_is_left_out_and_counted(load, column, value, field):
    with pytest.warns(SplatFileWarning, match=f"scene.bin: left out 1 .*{field}.*index 7"):
        scene = load(spoiled(column, value))
    np.testing.assert_array_equal(scene.means[:, 0], np.delete(columns()["x"], 7))


def sog_with_blank(side, name="low.webp", count=3):
    stream = io.BytesIO()
    Image.new("1", (side, side)).save(stream, "PNG", compress_level=1)
    return zipped(sog_files(count=count) | {name: stream.getvalue()})


def zip_bomb():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("meta.json", b" " * 20_000_000)
    return stream.getvalue()


def outside_sog():
    files = sog_files()
    return zipped(files | {"meta.json": files["meta.json"].replace(b"low.webp", b"../low.webp")})


BAD = {
    "empty": (b"", "empty"),
    "a picture": (b"\x89PNG....", "not a PLY, SPZ, SOG or glTF"),
    "cut header": (ply(columns())[:100], "truncated"),
    "cut PLY": (ply(columns())[:-1], "truncated.*claims 20 .* holds 19"),
    "cut text": (ply(columns(), text=True)[:-900], "truncated"),
    "cut SPZ": (spz()[:-9], "truncated"),
    "cut SPZ 4": (spz(4)[:-5], "truncated"),
    "cut SOG": (zipped(sog_files())[:-30], "truncated"),
    "cut image": (zipped(sog_files() | {"sh0.webp": b"RIFF"}), "sh0.webp is truncated"),
    "points": (ply({k: np.zeros(3, "f4") for k in "xyz"}), "point cloud.*opacity"),
    "anchors": (ply({k: v for k, v in columns().items() if k[0] != "f"}), "its own program.*f_dc"),
    "billion": (ply(columns()).replace(b"vertex 20", b"vertex 1000000000"), "1,000,000,000"),
    "many in text": (ply(columns(), text=True).replace(b"x 20", b"x 90000000"), "90,000,000"),
    "billion SPZ": (spz(count=10**9), "1,000,000,000"),
    "many in SPZ": (spz(count=9 * 10**7), "truncated.*90,000,000"),
    "many in SOG": (zipped(sog_files(count=9 * 10**7)), "90,000,000.*holds 4"),
    "mostly NaN": (spoiled("y", np.nan, slice(7, None)), "damaged.*non-finite.*means.*index 7"),
    "huge image": (sog_with_blank(4000), "low.webp is far too large.*4,000 x 4,000"),
    "huge palette": (sog_with_blank(4000, "palette.webp"), "palette.webp is far too large"),
    "many in a blank": (sog_with_blank(4000, count=16_000_000), "16,000,000 Gaussians in"),
    "zip bomb": (zip_bomb(), "would unpack to 20,000,000"),
    "bare index": (b'{"lodLevels": 1, "filenames": ["a/meta.json"], "tree": {}}', "chunk folders"),
    "lost chunk": (streamed_files()["lod-meta.json"], "needs a/meta.json, which is missing"),
    "chunk outside": (zipped(streamed_files(environment="/meta.json")), "outside its own folder"),
    "cut glTF": (glb()[:-4], "truncated"),
    "mesh": (glb(meshes=[{"primitives": [{}]}]), "no KHR_gaussian_splatting primitive"),
    "packed glTF": (glb(extensionsRequired=["EXT_meshopt_compression"]), "needs EXT_meshopt"),
    "stretched": (glb(nodes=[{"mesh": 0, "scale": [1, 2, 1]}]), "unevenly"),
    "circle of nodes": (glb(nodes=[{"mesh": 0, "children": [0]}]), "do not form a tree"),
    "odd SH": (ply(columns() | {"f_rest_9": np.zeros(COUNT, "f4")}), "10 f_rest"),
    "new SPZ": (spz(9), "version 9"),
    "outside": (outside_sog(), "outside its own folder"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_refused_by_name_and_cause_before_memory_is_spent(load, case):
    data, cause = BAD[case]
    tracemalloc.start()
    try:
        with pytest.raises(SplatFileError, match=f"scene.bin: .*{cause}"):
            load(data)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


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


def mutated_json(document, rng):
    """The document with one value, at any depth, replaced by one of the wrong kind."""
    holder = document
    while True:
        key = rng.choice(list(holder)) if isinstance(holder, dict) else rng.integers(len(holder))
        if not (holder[key] and isinstance(holder[key], dict | list)) or rng.random() < 0.2:
            break
        holder = holder[key]
    values = [None, -1, 0, 2.5, 10**400, "x", [], {}, [[1, 2]], [None] * 256, ["meta.json"], True]
    holder[key] = values[rng.integers(len(values))]
    return json.dumps(document).encode()


def mutating_json(name, *choices):
    def mutate(rng):
        files = choices[rng.integers(len(choices))]
        return zipped(files | {name: mutated_json(json.loads(files[name]), rng)})

    return mutate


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
    "sog meta": mutating_json("meta.json", *map(sog_files, (1, 2, 3))),
    "streamed index": mutating_json("lod-meta.json", streamed_files()),
    "glb": mutating(glb()),
    "gltf": lambda rng: mutated_json(gltf_document(), rng),
}


@pytest.mark.parametrize("kind", FUZZED)
def test_fuzzed_files_give_a_valid_scene_or_our_error(load, kind):
    rng, refused, rounds = np.random.default_rng(0), 0, 400
    for _ in range(rounds):
        data = FUZZED[kind](rng)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", SplatFileWarning)
                load(data).validate()
        except SplatFileError:
            refused += 1
    assert 0 < refused < rounds
