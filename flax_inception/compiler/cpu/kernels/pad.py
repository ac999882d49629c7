"""A copy of a convolution's input in its own type, with the padding in place.

A row of its window is then one run of values, so a stem's three channels fill the microkernel.
"""

from ..builder import F32, I32, loop, maximum, minimum, switch, when, where
from ..program import Kernel, Type
from ..vectors import AHEAD, fill, first_lanes, narrow, prefetch
from .task import Task


def pad(task: Task, kernel: Kernel) -> None:
    """A tile is a row of the copy. Values become `x * gain + bias`, and the padding `bias`.

    With a stride, a row of the copy interleaves the pixels of so many rows: space to depth.
    """
    step, target = task.step, task.target
    output = task.output()
    gain, bias = (task.address(place).load(F32) for place in (output.gain, output.bias))
    source, length = task.address(step.input), step.output_width * output.stride
    pixel = output.stride // (step.stride * step.stride)
    # Pixels without gaps between them are one long pixel.
    dense = step.input_stride.equals(step.depth * kernel.input.size) & step.stride.equals(1)
    left, cropped = maximum(step.left, 0), maximum(-step.left, 0)  # a gradient's may be negative
    width = minimum(step.width - cropped, step.output_width * step.stride - left)
    pixels, depth = where(dense, 1, width), where(dense, width * step.depth, step.depth)
    for row in loop(task.end, task.first):
        image, out = row // step.output_height, task.address(output.place) + row * length
        fill(out, bias.to(I32), length)
        for i in loop(step.stride):
            y = row % step.output_height * step.stride + i - step.top
            old = source + ((image * step.height + y) * step.width + cropped) * step.input_stride
            new = out + (left * step.stride + i) * pixel
            with when(y.within(step.height)):
                for stored in switch(output.type, (Type.FLOAT32, Type.BFLOAT16, Type.UINT8)):
                    for x in loop(pixels):
                        for c in loop(depth, 0, target.lanes):
                            for used in first_lanes(target, depth - c):
                                address = old + x * step.input_stride + c * kernel.input.size
                                prefetch(address + AHEAD)
                                values = used.read(address, kernel.input) * gain + bias
                                address = new + x * step.stride * pixel + c * stored.size
                                used.store(address, narrow(target, values, stored))
