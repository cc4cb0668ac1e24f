"""A tiny language model, logged to TensorBoard in ./output. Run it with `torchrun --nproc-per-node 2`."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import trackmerge

if __name__ == "__main__":
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
    counting = [torch.arange(start, start + 16) % 32 for start in range(320)]
    arguments = TrainingArguments(
        "output",
        report_to="tensorboard",
        max_steps=20,
        logging_steps=5,
        learning_rate=0.01,
        use_cpu=torch.cuda.device_count() < 2,
    )
    data = [{"input_ids": tokens, "labels": tokens} for tokens in counting]
    trainer = Trainer(model=model, args=arguments, train_dataset=data)
    trackmerge.wrap(trainer)
    trainer.train()
