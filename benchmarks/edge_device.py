"""A nodule model on one core, without torch: python benchmarks/edge_device.py FILE.onnx"""

import resource
import sys
import timeit
from pathlib import Path

import numpy as np
import onnxruntime

if __name__ == "__main__":
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(sys.argv[1], options)
    hu = np.random.default_rng(0).uniform(-1000, 400, session.get_inputs()[0].shape).astype("f4")
    inputs = {"hu": hu, "spacing_mm": np.ones((1, 3), "f4")}
    seconds = timeit.repeat(lambda: session.run(None, inputs), number=1, repeat=100)
    print(
        f"{1000 * np.median(seconds):.1f} ms a window, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f} MB at the peak, "
        f"from a file of {Path(sys.argv[1]).stat().st_size / 1e6:.1f} MB"
    )
