"""A sink that keeps frames in a list."""

from layerscope.records import Histogram, Scalar


class MemorySink:
    def __init__(self):
        self.frames = []
        self.closed = 0

    def write(self, frame):
        self.frames.append(frame)

    def flush(self):
        pass

    def close(self):
        self.closed += 1

    def records(self, tag):
        return [(f.x, r) for f in self.frames for r in f.records if r.tag == tag]

    def tags(self):
        return {record.tag for frame in self.frames for record in frame.records}

    def steps(self, tag):
        return [step for step, _ in self.records(tag)]

    def scalars(self, tag):
        return {step: r.value for step, r in self.records(tag) if isinstance(r, Scalar)}

    def histograms(self, tag):
        return {step: r.summary for step, r in self.records(tag) if isinstance(r, Histogram)}

    def notes(self):
        return "\n".join(record.text for _, record in self.records("layerscope/notes"))
