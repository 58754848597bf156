"""Sends a TRL trainer's weights to an engine, before each rollout and when training ends.

A sharded model is gathered whole. A PEFT model goes as its adapter, unmerged.
"""

import secrets
import shutil
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list, is_peft_model
from transformers import TrainerCallback

from tokengym.sdk.policy import Policy
from tokengym.training.main_process import publish_weights


class WeightSync(TrainerCallback):  # type: ignore[misc]
    """Saves the weights and has the engine load them. All processes call it, and only the main one sends."""

    def __init__(self, trainer: Any, policy: Policy, parent: Path) -> None:
        self._trainer, self._policy, self._parent = trainer, policy, parent
        self._step: int | None = None
        self._served: Path | None = None
        trainer.add_callback(self)

    def catch_up(self) -> None:
        if self._step != self._trainer.state.global_step:
            self._send()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._step = None

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._send()  # whatever the step, since `load_best_model_at_end` changes the weights and not the step

    def _send(self) -> None:
        trainer, version = self._trainer, f"step-{self._trainer.state.global_step}"
        (folder,) = broadcast_object_list([self._parent / f"{version}-{secrets.token_hex(4)}"])
        self._save(folder)
        trainer.accelerator.wait_for_everyone()
        as_adapter = is_peft_model(trainer.model)
        publish_weights(trainer.accelerator, self._policy, folder, as_adapter=as_adapter, version=version)
        if self._served and trainer.accelerator.is_main_process:
            shutil.rmtree(self._served, ignore_errors=True)
        self._step, self._served = trainer.state.global_step, folder

    def _save(self, folder: Path) -> None:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        if not trainer.is_fsdp_enabled:
            trainer.save_model(str(folder), _internal_call=True)  # or it would go to the Hub too
            return
        # Under FSDP, `save_model` writes nothing unless checkpoints are whole, and by default they are sharded.
        weights = accelerator.get_state_dict(trainer.model)
        if accelerator.is_main_process:
            model = accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
            model.save_pretrained(folder, state_dict=weights)
            trainer.processing_class.save_pretrained(folder)
