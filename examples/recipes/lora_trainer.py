"""Tunes LoRA adapters with transformers' Trainer: `spotweld launch lora_trainer.py`."""

import tempfile

import peft
import torch
import transformers as hf


def main() -> dict[str, torch.Tensor]:
    hf.set_seed(0)
    config = hf.LlamaConfig(
        vocab_size=128, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(hf.LlamaForCausalLM(config), adapters)
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(128, (4, 24))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder, torch_compile=True, max_steps=6, per_device_train_batch_size=4,
            learning_rate=1e-2, logging_steps=1, save_strategy="no", report_to="none",
        )  # fmt: skip
        trainer = hf.Trainer(model, arguments, train_dataset=texts)
        trainer.train()
    steps = [step for step in trainer.state.log_history if "loss" in step]
    return {name: torch.tensor([step[name] for step in steps]) for name in ("loss", "grad_norm")}


if __name__ == "__main__":
    print(main())
