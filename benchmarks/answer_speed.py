"""What each further token of SmolVLM's answer costs, in plain backward passes, with one tile."""

from functools import partial
from statistics import median

import torch
import transformers as hf
from timing import in_turns, options, print_times

import vitscope
from vitscope.data.example import prepare
from vitscope.data.images import SAMPLE

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT, ANSWER = "What animal is this?", "A striped cat looks at the camera."


def random_model_of_same_shape(device: str) -> vitscope.Model:
    import talkers

    tower = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
    text = {"hidden_size": 576, "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = hf.Idefics3Config(
        vision_config=tower | {"image_size": 512, "patch_size": 16},
        text_config=talkers.TEXT | text | {"model_type": "llama", "head_dim": 64, "intermediate_size": 1536},
        scale_factor=4,
        image_token_id=3,
        pad_token_id=0,
    )
    images = hf.Idefics3ImageProcessor(max_image_size={"longest_edge": 512})
    chat = talkers.template("<image>")
    processor = hf.Idefics3Processor(images, talkers.tokenizer(), image_seq_len=64, chat_template=chat)
    return vitscope.load(hf.Idefics3ForConditionalGeneration(config), processor=processor, device=device)


def main() -> None:
    args = options(__doc__, rounds=2).parse_args()
    try:
        model, answer = vitscope.load(MODEL, device=args.device), ANSWER
    except vitscope.InputError:
        print(f"{MODEL} could not be loaded, so the weights are random.")
        model, answer = random_model_of_same_shape(args.device), "A cat sits."
    model.module.requires_grad_(False)
    dialogue = model.ask(prepare(SAMPLE, model.preprocess), PROMPT, answer, tiles=False)
    pixels = dialogue.pixels[None].to(model.device, copy=True).requires_grad_()
    score = dialogue(pixels)[0, 2]
    explain = partial(
        vitscope.explain, model, SAMPLE, prompt=PROMPT, answer=answer, tiles=False, progress=False, check=False
    )
    jobs = {
        "One token": partial(explain, "cat"),
        "A plain backward pass": partial(torch.autograd.grad, score, pixels, retain_graph=True),
        f"All {dialogue.num_outputs} tokens": explain,
    }
    jobs["One token"]()
    seconds = in_turns(jobs, args.rounds, warm_up=False)
    print_times(seconds)
    one, plain, whole = map(median, seconds.values())
    print(f"Each further token, in plain backward passes: {(whole - one) / (dialogue.num_outputs - 1) / plain:.2f}")


if __name__ == "__main__":
    main()
