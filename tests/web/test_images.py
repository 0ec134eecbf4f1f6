import base64
import io
import random

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests import servers
from tests.multimodal.tiny_multimodal import write_multimodal_model
from tests.servers import wait_until
from tests.web.chat import EXPORT_V1_PATH

COPY_IMAGE = """async (url) => {
    const bytes = Uint8Array.from(atob(url), (character) => character.charCodeAt(0));
    await navigator.clipboard.write([new ClipboardItem({"image/png": new Blob([bytes], {type: "image/png"})})]);
}"""
CREATE_DATA_TRANSFER = """([data, text]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([Uint8Array.from(atob(data), (character) => character.charCodeAt(0))], "a.png"));
    if (text) transfer.setData("text/plain", text);
    return transfer;
}"""


@pytest.fixture(scope="module")
def vision_server(browser, tmp_path_factory):
    with servers.start_server(
        "--kernels", "stock", model=write_multimodal_model(tmp_path_factory.mktemp("seeing"))
    ) as running:
        yield running


@pytest.fixture
def vision_chat(open_chat, vision_server):
    chat = open_chat(vision_server.url)
    chat.set_settings(max_tokens=2, temperature=0)
    return chat


def encode_image(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def create_solid_png(colour):
    return encode_image(Image.new("RGBA", (40, 30), colour))


def attach_files(chat, **files):
    with chat.page.expect_file_chooser() as chooser:
        chat.get_button("Attach an image").click()
    chooser.value.set_files([{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()])


def decode_images(message):
    urls = [part["image_url"]["url"] for part in message["content"] if part["type"] == "image_url"]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB") for url in urls]


def get_corner_colours(message):
    return [image.getpixel((0, 0)) for image in decode_images(message)]


def test_images_are_chosen_pasted_or_dropped_and_reach_the_model(vision_chat):
    chat, waiting = vision_chat, vision_chat.page.locator("#attached img")
    attach_files(chat, red=create_solid_png("red"), blue=create_solid_png("blue"))
    chat.get_button("Remove image 2").click()
    chat.page.evaluate(COPY_IMAGE, base64.b64encode(create_solid_png("lime")).decode())
    chat.message_box.press("Control+v")
    expect(waiting).to_have_count(2)
    clear = chat.page.evaluate_handle(
        CREATE_DATA_TRANSFER, [base64.b64encode(create_solid_png((0, 0, 0, 0))).decode(), None]
    )
    chat.page.locator("#scroller").dispatch_event("drop", {"dataTransfer": clear})
    expect(waiting).to_have_count(3)
    chat.reload_page()
    expect(waiting).to_have_count(3)
    chat.send_and_wait("Which colours?")
    expect(waiting).to_have_count(0)
    expect(chat.response).to_contain_text("to first token")
    [user_message] = chat.requests[0]["messages"]
    assert get_corner_colours(user_message) == [(255, 0, 0), (0, 255, 0), (255, 255, 255)]
    assert user_message["content"][-1] == {"type": "text", "text": "Which colours?"}
    chat.reload_page()
    shown = chat.page.locator("article.user img")
    wait_until(lambda: shown.evaluate_all("all => all.map((image) => image.naturalWidth)") == [40] * 3)


def test_an_image_alone_is_a_message_and_stays_through_an_edit_and_later_turns(vision_chat):
    chat = vision_chat
    attach_files(chat, red=create_solid_png("red"))
    chat.get_button("Send").click()
    chat.wait_for_response()
    chat.get_button("Edit").click()
    chat.page.keyboard.type("What is it?\n")
    chat.wait_for_response()
    chat.send_and_wait("Why?")
    expect(chat.response).to_contain_text("to first token")
    first_messages = [request["messages"][0] for request in chat.requests]
    assert [(get_corner_colours(first), len(first["content"])) for first in first_messages] == [
        ([(255, 0, 0)], n) for n in (1, 2, 2)
    ]
    chat.get_button("Edit").first.click()
    chat.get_button("Send without images").click()
    chat.wait_for_response()
    assert chat.requests[-1]["messages"] == [{"role": "user", "content": "What is it?"}]


def test_a_photograph_is_sent_upright_small_and_without_its_metadata(vision_chat):
    photo = Image.frombytes("RGB", (400, 200), random.Random(0).randbytes(240_000)).resize((2000, 1000))
    photo.paste("red", (0, 0, 200, 200))
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "Secret camera"})  # Orientation (90 degrees) and Make
    attach_files(vision_chat, photo=encode_image(photo, "JPEG", exif=exif))
    data = base64.b64decode(vision_chat.page.locator("#attached img").get_attribute("src").partition(",")[2])
    kept = Image.open(io.BytesIO(data))
    assert (kept.format, kept.size) == ("JPEG", (768, 1536))
    assert kept.getpixel((760, 8)) == pytest.approx((255, 0, 0), abs=8)
    assert b"Secret" not in data


def test_a_file_that_cannot_be_attached_is_named_and_the_rest_stay(vision_chat):
    vision_chat.message_box.fill("Look")
    attach_files(vision_chat, notes=b"not an image", **{f"p{n}": create_solid_png("red") for n in range(9)})
    alert = vision_chat.page.locator("#image-notice")
    expect(alert).to_contain_text("“notes” was not attached: it is not an image")
    expect(alert).to_contain_text("“p8” was not attached: a message holds 8 images at most")
    expect(vision_chat.page.locator("#attached img")).to_have_count(8)
    expect(vision_chat.message_box).to_have_value("Look")


def test_cells_copied_with_an_image_of_themselves_paste_as_text(vision_chat):
    paste = "(box, data) => box.dispatchEvent(new ClipboardEvent('paste', {clipboardData: data, cancelable: true}))"
    for text, default_allowed in [("1\t2", True), ("/home/me/a.png", False)]:
        data = vision_chat.page.evaluate_handle(
            CREATE_DATA_TRANSFER, [base64.b64encode(create_solid_png("red")).decode(), text]
        )
        assert vision_chat.message_box.evaluate(paste, data) == default_allowed
    expect(vision_chat.page.locator("#attached img")).to_have_count(1)


def test_a_model_without_vision_is_offered_no_images_and_sent_none(chat):
    expect(chat.get_button("Attach an image")).to_be_hidden()
    chat.page.evaluate(COPY_IMAGE, base64.b64encode(create_solid_png("red")).decode())
    chat.message_box.press("Control+v")
    expect(chat.page.locator("#image-notice")).to_contain_text("this model does not support images")
    chat.import_file(EXPORT_V1_PATH.read_bytes())
    chat.open_conversation("Weirs")
    expect(chat.page.locator("article.user").last).to_contain_text("is sent only the text")
    chat.set_settings(max_tokens=1)
    chat.get_button("Regenerate").last.click()
    chat.wait_for_response()
    expect(chat.response).to_contain_text("to first token")
    assert chat.requests[0]["messages"][-1] == {"role": "user", "content": "How is its flow measured?"}
