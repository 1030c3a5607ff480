"""The tokens whose embeddings a model replaces with the features of an image, a video or a sound."""

from vlfix._seams.models import token_id
from vlfix._seams.trainers.samples import KINDS
from vlfix._seams.upstream import Config, Processor


def placeholder_ids(config: Config, processor: Processor = None) -> set[int]:
    """Returns those that the config names, and asks the processor for the kinds that it leaves out."""
    tokenizer = getattr(processor, "tokenizer", None)
    # The processor comes last: what Gemma 3's calls its image token only opens an image.
    owners = (tokenizer,) if config is None else (config, getattr(config, "thinker_config", None))
    found = {getattr(config, "image_low_res_id", None)}  # Molmo 3 has a second one, for the overview
    for kind in KINDS:
        ids = [token_id(owner, kind) for owner in (*owners, processor)]
        if tokenizer is not None and (spelled := getattr(processor, f"{kind}_token", None)):
            converted = tokenizer.convert_tokens_to_ids(str(spelled))
            ids.append(None if converted == tokenizer.unk_token_id else converted)
        found.add(next((each for each in ids if each is not None), None))
    return {each for each in found if each is not None}
