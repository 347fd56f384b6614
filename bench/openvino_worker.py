"""Generate with OpenVINO GenAI. `engines.py` runs this file with the Python of the environment that has it.

Its arguments are the model's folder and the threads. Each line of input is a JSON list of the prompts and the count of
new tokens. Each answer has the seconds from the start to each step, and the first token of each sequence.
"""

import json
import sys

import numpy as np


def main(folder: str, threads: str) -> None:
    import openvino
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=int(threads))
    print(json.dumps(openvino_genai.__version__), flush=True)
    for line in sys.stdin:
        prompts, count = json.loads(line)
        ids = np.array(prompts, dtype=np.int64)
        inputs = openvino_genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        result = pipeline.generate(inputs, max_new_tokens=count, ignore_eos=True, do_sample=False)
        first, whole = result.perf_metrics.get_ttft().mean, result.perf_metrics.get_generate_duration().mean
        times = [0, *np.linspace(first / 1e3, whole / 1e3, count)]
        print(json.dumps([times, [tokens[0] for tokens in result.tokens]]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
