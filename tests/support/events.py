"""Read TensorBoard event files back with TensorBoard's own loader, and none of layerscope."""

import html
import io
import re
import wave
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData


def decode_png(data):
    """Pixels of shape (height, width, channels)."""
    return np.atleast_3d(np.asarray(Image.open(io.BytesIO(data))))


def decode_wav(data):
    """Samples of shape (frames, channels), and their rate."""
    with wave.open(io.BytesIO(data)) as sound:
        levels = np.frombuffer(sound.readframes(sound.getnframes()), np.int16)
        return levels.reshape(-1, sound.getnchannels()) / 32767, sound.getframerate()


def visible_text(page):
    """What a browser shows of some HTML: a table row a line, with tabs between its cells."""
    page = re.sub(r"(?s)<style.*?</style>", "", page)
    page = re.sub(r"</t[dh]>\s*(?=<t[dh])", "\t", page)
    page = re.sub(r"\s*</tr>\s*(</thead>\s*<tbody>\s*)?(<tr>\s*)?", "\n", page)
    page = re.sub(r"<br ?/?>", "\n", page)
    return html.unescape(re.sub(r"<[^>]*>", "", page)).strip("\n")


class Events:
    """The event files under one folder. Where a tag has a step twice, the later value counts."""

    def __init__(self, logdir):
        self.files = sorted(Path(logdir).rglob("*tfevents*"))
        self.events = [e for file in self.files for e in LegacyEventFileLoader(str(file)).Load()]
        self._values = defaultdict(list)
        for event in self.events:
            for value in event.summary.value:
                self._values[value.tag].append((event.step, value))

    def tags(self):
        return set(self._values)

    def steps(self, tag):
        """Every step of the tag in the order written, repeats included."""
        return [step for step, _ in self._values.get(tag, [])]

    def values(self, tag, field):
        found = self._values.get(tag, [])
        return {step: getattr(value, field) for step, value in found if value.HasField(field)}

    def scalars(self, tag):
        return self.values(tag, "simple_value")

    def histograms(self, tag):
        return {
            step: (np.array(h.bucket, np.int64), np.array([h.min, *h.bucket_limit[:-1], h.max]))
            for step, h in self.values(tag, "histo").items()
        }

    def images(self, tag):
        return {x: decode_png(i.encoded_image_string) for x, i in self.values(tag, "image").items()}

    def audio(self, tag):
        return {x: decode_wav(a.encoded_audio_string) for x, a in self.values(tag, "audio").items()}

    def html(self, tag):
        """Texts as TensorBoard renders them."""
        return {
            step: markdown_to_safe_html(tensor.string_val[0])
            for step, tensor in self.values(tag, "tensor").items()
            if tensor.string_val
        }

    def texts(self, tag):
        return {step: visible_text(page) for step, page in self.html(tag).items()}

    def graph(self):
        """The run's last GraphDef, or None."""
        graphs = [event.graph_def for event in self.events if event.HasField("graph_def")]
        return GraphDef.FromString(graphs[-1]) if graphs else None

    def hparams(self):
        """The run's row in the HParams tab, which only ever shows the first that was written."""
        for _, value in self._values.get("_hparams_/session_start_info", []):
            data = HParamsPluginData.FromString(value.metadata.plugin_data.content)
            found = data.session_start_info.hparams
            return {name: getattr(v, v.WhichOneof("kind")) for name, v in found.items()}
        return {}


def read_events(logdir):
    return Events(logdir)
