"""Fine-tunes a pretrained language model with LoRA on the paragraphs of some text files.

finetune_lora.py runs on a mesh, and finetune_lora_alone.py in one process. They differ in three
lines, give the same losses, and continue from each other's checkpoints.

    pip install './client/python[huggingface]' peft
    build/bin/shardplan-server &
    torchrun --standalone --nproc-per-node=4 examples/finetune_lora.py docs/guides/*.md
    python examples/finetune_lora_alone.py docs/guides/*.md
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", default="lora", help="a run continues from its checkpoints")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=64, help="the most tokens of a paragraph")
    parser.add_argument(
        "--mesh", type=int, nargs="+", help="for finetune_lora.py: the mesh's shape"
    )
    parser.add_argument("--server", default="127.0.0.1:50051", help="for finetune_lora.py")
    flags = parser.parse_args()
    Path(flags.output).mkdir(parents=True, exist_ok=True)

    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    paragraphs = [x for path in flags.texts for x in path.read_text().split("\n\n") if x.strip()]
    rows = [tokenizer(x, truncation=True, max_length=flags.length) for x in paragraphs]

    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8))
    args = transformers.TrainingArguments(
        flags.output,
        max_steps=flags.steps,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        per_device_train_batch_size=8,
        accelerator_config={"split_batches": True},  # So it is 8 in all, on any number of ranks.
        logging_steps=1,
        save_steps=10,
        use_cpu=not torch.cuda.is_available(),
    )
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = transformers.Trainer(model, args, collate, rows)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(flags.output))
    trainer.save_model()


if __name__ == "__main__":
    main()
