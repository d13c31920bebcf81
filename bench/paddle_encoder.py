"""Trains paddle.nn.TransformerEncoder under to_static, unfused and fused, each in its own process."""

import argparse
import multiprocessing
import resource
import statistics
import time


def train(fused: bool, length: int, steps: int) -> None:
    import paddle

    import heedful.paddle

    fusion = heedful.paddle.fuse_in_to_static() if fused else None
    paddle.seed(0)
    layer = paddle.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0)
    model = paddle.jit.to_static(paddle.nn.TransformerEncoder(layer, 2), full_graph=True)
    optimizer = paddle.optimizer.SGD(0.5, model.parameters())
    x, target = paddle.randn([2, length, 256]), paddle.randn([2, length, 256])
    seconds = []
    for _ in range(steps):
        start = time.process_time()
        loss = paddle.nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        last = float(loss)
        seconds.append(time.process_time() - start)
    print(
        f"{fusion.replaced if fusion else 0} fused: last loss {last:.6f},",
        f"median step {1e3 * statistics.median(seconds):.0f} ms of CPU time,",
        f"peak of the process {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=5)
    flags = parser.parse_args()
    for fused in (False, True):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(train, (fused, flags.length, flags.steps))
            pool.close()
            pool.join()


if __name__ == "__main__":
    main()
