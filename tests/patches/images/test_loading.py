"""The model sees the image that a viewer shows, in whatever form and place it is stored."""

import base64
import functools
import http.server
import io
import threading
from pathlib import Path

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from stacks import has, needs

pytest.importorskip("trl")

from row_sets import as_a_dataset

import vlfix
from vlfix._lab.case import TOLERANCE
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.steps.plan import noise_image, reward_of
from vlfix._lab.steps.tool_calls import tool_step_error
from vlfix._lab.steps.written import WrittenStep, dataset
from vlfix._seams.trainers.loader import Loader
from vlfix.patches.images.image_loading_probe import on_a_transparent_page

ROWS = list(dataset())
MISREAD, PLAIN = ("RGBA", "LA", "keyed", "rotated"), ("RGB", "L", "P", "opaque RGBA")


def file_and_view(kind, image):
    """A PNG's bytes, and what a viewer with a white page shows of it."""
    grey, options, file = image.convert("L"), {}, io.BytesIO()
    if kind in ("RGBA", "LA"):
        stored, shown = on_a_transparent_page(grey).convert(kind), grey
    elif kind == "keyed":
        ink = numpy.asarray(grey) < 128
        stored, shown = Image.frombytes("P", grey.size, ink.astype("uint8").tobytes()), Image.fromarray(~ink)
        stored.putpalette([0] * 6)
        options["transparency"] = 0
    elif kind == "rotated":
        stored, shown, options["exif"] = image.transpose(Image.ROTATE_90), image, Image.Exif()
        options["exif"][0x0112] = 6
    else:
        stored = shown = image.convert(kind.split()[-1])
    stored.save(file, "PNG", **options)
    return file.getvalue(), shown.convert("RGB")


def stored_as(form, data, path):
    path.write_bytes(data)
    encoded = base64.b64encode(data).decode()
    forms = {"path": str(path), "Path": path, "bytes": data, "undecoded": {"bytes": data, "path": None}}
    return (forms | {"base64": encoded, "data": f"data:image/png;base64,{encoded}", "object": Image.open(path)})[form]


FORMS = ("path", "Path", "bytes", "undecoded", "base64", "data", "object")


@settings(max_examples=10 if has(transformers=">=5") else 4)
@given(
    kinds=st.lists(st.sampled_from(MISREAD + PLAIN[:1]), min_size=4, max_size=4),
    form=st.sampled_from(FORMS),
    is_inline=st.booleans(),
)
def test_any_form_in_any_place(tmp_path_factory, kinds, form, is_inline):
    kinds = [kind.replace("rotated", "RGBA") if form == "object" else kind for kind in kinds]
    folder, rows, shown = tmp_path_factory.mktemp("images"), [], []
    for row, kind in zip(ROWS, kinds, strict=True):
        data, view = file_and_view(kind, row["image"])
        cell = stored_as(form, data, folder / f"{row['row']}.png")
        content = [{"type": "image", "image": cell}, {"type": "text", "text": row["prompt"][0]["content"]}]
        inline = {"row": row["row"], "prompt": [{"role": "user", "content": content}]}
        rows.append(inline if is_inline else row | {"image": cell})
        shown.append(row | {"image": view})
    vlfix.apply(strict=True)
    assert WrittenStep("llava", as_a_dataset(rows), shown=shown).run().loss_error(with_rollout=True) < TOLERANCE


@pytest.mark.parametrize("form", ["path", "base64", "data", "object"])
@pytest.mark.parametrize("kind", PLAIN)
def test_an_opaque_image_is_passed_on_untouched(tmp_path, kind, form):
    cell = stored_as(form, file_and_view(kind, ROWS[1]["image"])[0], tmp_path / "a.png")
    assert Loader(None, takes_paths=True).image(cell, "") is cell


def test_an_opaque_file_is_not_decoded(tmp_path, monkeypatch):
    path = stored_as("path", file_and_view("RGB", ROWS[1]["image"])[0], tmp_path / "a.png")
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("its pixels were read"))
    assert Loader(None, takes_paths=True).image(path, "") is path


def test_an_image_that_the_user_opened_keeps_its_rotation(tmp_path):
    opened = stored_as("object", file_and_view("rotated", ROWS[1]["image"])[0], tmp_path / "a.png")
    assert Loader(None, takes_paths=True).image(opened, "") is opened


def test_a_file_that_cannot_be_read_is_left_to_the_libraries_own_error(tmp_path):
    (tmp_path / "a.png").write_text("no image")
    for cell in (str(tmp_path / "a.png"), str(tmp_path / "missing.png")):
        assert Loader(None, takes_paths=False).image(cell, "") is cell


def test_an_address(tmp_path):
    data, view = file_and_view("RGBA", ROWS[1]["image"])
    (tmp_path / "a.png").write_bytes(data)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        part = {"type": "image", "url": f"http://127.0.0.1:{server.server_port}/a.png"}
        assert Loader(None, takes_paths=True).parts([part] * 2, "") == [{"type": "image", "image": view}] * 2


def test_a_processor_that_is_set_up_for_16_bits_gets_them():
    deep = Image.fromarray(numpy.full((8, 8), 40000, "uint16"))
    loader = Loader(type("Processor", (), {"rescale_factor": 1 / 65535}), takes_paths=True)
    assert loader.image(deep, "") is deep and not loader.complaints


def test_the_rewards_get_the_cells_as_written(patched, tmp_path):
    cells = [stored_as("Path", file_and_view("RGBA", row["image"])[0], tmp_path / f"{row['row']}.png") for row in ROWS]
    given = []
    rows = as_a_dataset([row | {"image": cell} for row, cell in zip(ROWS, cells, strict=True)])
    WrittenStep("llava", rows, reward=lambda image, **others: given.extend(image) or reward_of(**others)).run()
    assert set(given) == set(cells) and all(isinstance(cell, Path) for cell in given)


@needs(trl=">=1.20")
def test_a_tools_image(patched):
    grey = noise_image(7, (64, 128)).convert("L")
    assert tool_step_error("qwen2_5_vl", "s s", on_a_transparent_page(grey), grey.convert("RGB")) < TOLERANCE


def stop_of_this_rank(_rank):
    deep = Image.fromarray(numpy.full((16, 16), 40000, "uint16"))
    rows = as_a_dataset([*ROWS[:3], ROWS[3] | {"image": deep}])
    with pytest.raises(ValueError) as caught:
        WrittenStep("llava", rows, per_device_train_batch_size=4).run()
    return str(caught.value)


def test_one_ranks_image_stops_both(patched):
    assert all("the column `image` has mode I" in message for message in on_two_ranks(stop_of_this_rank))
