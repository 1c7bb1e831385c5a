"""Runs one workload in llama.cpp for compare_generation.py: once for each line read, printing its tokens a second.

Only the library's own calls are timed. As in llama-bench, the tokens are random and nothing is sampled.
"""

import random
import sys
import time

import llama_cpp


def main() -> None:
    threads, flash_attention, sequences, prompt, steps = map(int, sys.argv[2:])
    quiet = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(quiet, None)
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(sys.argv[1].encode(), llama_cpp.llama_model_default_params())
    vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = sequences * (prompt + steps), sequences
    settings.n_batch = max(settings.n_batch, sequences * prompt)
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type = flash_attention
    context = llama_cpp.llama_init_from_model(model, settings)
    batch = llama_cpp.llama_batch_init(sequences * prompt, 0, 1)

    def feed(first: int, length: int) -> float:
        """Adds tokens to every sequence, and returns the seconds that took."""
        batch.n_tokens = sequences * length
        for row in range(batch.n_tokens):
            batch.token[row], batch.pos[row] = random.randrange(vocab), first + row % length
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, row // length
            batch.logits[row] = row % length == length - 1
        start = time.perf_counter()
        if llama_cpp.llama_decode(context, batch) != 0:
            sys.exit("llama_decode failed")
        llama_cpp.llama_synchronize(context)
        return time.perf_counter() - start

    memory = llama_cpp.llama_get_memory(context)

    def run(count: int) -> float:
        """Decoding keeps the prompt that the warm-up read."""
        llama_cpp.llama_memory_seq_rm(memory, -1, prompt if count else 0, -1)
        if count == 0:
            return sequences * prompt / feed(0, prompt)
        return sequences * count / sum(feed(prompt + step, 1) for step in range(count))

    warm_up = run(0)
    print(run(4) if steps else warm_up, flush=True)
    for _ in sys.stdin:
        print(run(steps), flush=True)


if __name__ == "__main__":
    main()
