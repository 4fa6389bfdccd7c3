"""Fine-tunes a Hugging Face language model on a text file, on every rank of a job:

    mesh run -n 4 --restart-ranks 10 python finetune.py book.txt tuned

It needs `transformers`. Kill any rank or machine meanwhile, and the others go on.
"""

import argparse
from pathlib import Path

import torch
import transformers

import meshd.torch


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model on a text file")
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path, help="the directory for the tuned model")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a directory")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=4, help="sequences on each rank")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < arguments.length:
        parser.error(f"the text has {len(tokens)} tokens; give a longer one, or lower --length")
    sequences = tokens.unfold(0, arguments.length, 1)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, arguments.steps)

    with meshd.torch.Replicas(model, optimizer, extra={"scheduler": scheduler}) as replicas:
        while replicas.steps < arguments.steps:
            # A batch follows from the step and the rank, so a restart needs no loader's state.
            random = torch.Generator().manual_seed(replicas.steps * 16_384 + replicas.rank)
            batch = sequences[torch.randint(len(sequences), (arguments.batch,), generator=random)]
            loss = model(batch, labels=batch).loss
            loss.backward()
            replicas.average()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            replicas.step()
            scheduler.step()
            if replicas.rank == replicas.ranks[0]:
                print(f"step {replicas.steps}: loss {loss.item():.3f} on {replicas.size} ranks")

    # Rank 0 may be the one that was lost.
    if replicas.rank == replicas.ranks[0]:
        model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
