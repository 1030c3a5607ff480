"""The order of the fixes at each seam that several share. `vlfix steps` prints it, with each fix's function.

The phases come first: check, prepare, split, around, replace, after. Within one, fixes run in the order of this file,
so an earlier `around` encloses a later one.
"""

from enum import IntEnum, auto


class AtRollout(IntEnum):
    """`_generate_and_score_completions`, `_generate` within it, and online DPO's `training_step`.

    They share one order, since before TRL 0.24, and in online DPO, one method does the work of both.
    """

    # The rows are edited and checked.
    STORED_ROWS = auto()
    VIDEO_FILES = auto()
    INLINE_IMAGES = auto()
    IMAGE_LOADING = auto()
    EMPTY_CELLS = auto()
    OBSERVATIONS = auto()
    IMAGE_IN_EVERY_ROW = auto()
    PROMPT_LENGTHS = auto()
    SHARDED_ADAPTERS = auto()
    ZERO_DIRECT_READS = auto()
    # The context is set, for all that follows. The last three of these look at the finished batch.
    CONTEXT = auto()
    BAD_ROWS = auto()
    SHARING = auto()
    GROUPED_ROWS = auto()
    TICKETS_FOR_THE_LOSS = auto()
    MASKED_IMAGES = auto()
    EDITED_IMAGES = auto()
    # Each row's media are noted, and each fault says whether they need the media route.
    SAMPLES = auto()
    DROPPED_INPUTS = auto()
    DROPPED_VIDEO = auto()
    MISSED_IMAGES = auto()
    TWO_WAY_PREFIX = auto()
    TEXT_ONLY_ROWS = auto()
    IMAGE_OPTIONS = auto()
    COPY_BEFORE_REWARDS = auto()
    # These need the context and the samples, and do not depend on each other.
    IMAGE_LOG = auto()
    STOP_TOKENS = auto()
    UNSCORED_REWARDS = auto()  # round the next, whose scale it keeps
    REWARD_SCALING = auto()
    VLLM_SETTINGS = auto()
    ROLLOUT_FUNC = auto()
    VLLM_FEATURES = auto()
    LOSS_DENOMINATOR = auto()


class AtProcessor(IntEnum):
    """The processor's `__call__`, `apply_chat_template` and `__setattr__`."""

    ONE_BOS = auto()  # the tickets keep the options that it sets
    TICKETS = auto()
    TRUNCATION = auto()
    TEXT_ONLY_ROWS = auto()  # it calls the processor twice, and both calls need the two below
    NO_PADDING = auto()
    LEFT_PADDING = auto()
    ASSISTANT_MASK = auto()
    PIXEL_BUDGET = auto()
    VIDEO_PACE = auto()
    PADDING_SIDE = auto()
    TURN_IMAGES = auto()  # it hands a proxy inward, so it comes last


class Generate(IntEnum):
    """A model's `generate`."""

    WAITING_RANK = auto()
    ZERO_DIRECT_READS = auto()
    LOST_MEDIA = auto()  # a blank row brings media of its own
    BLANK_ROW = auto()
    TICKETS = auto()  # the media come before the fixes that look for them
    KEEP_CACHE = auto()
    SAMPLING = auto()
    MARKERS = auto()
    IMAGE_TYPES = auto()
    STATISTICS = auto()
    STOP_TOKENS = auto()
    FINISHED_RANK = auto()
    NO_CHECKPOINTING = auto()
    SEVERAL_RETURNS = auto()
    AUTOCAST = auto()
    SHARING = auto()
    SHARED_PREFILL = auto()
    FINISHED_ROWS = auto()
    SHARED_TOWER = auto()


class Decoding(IntEnum):
    """`prepare_inputs_for_generation`."""

    POSITIONS = auto()
    MERGE_ONCE = auto()


class Vllm(IntEnum):
    """`generate` of a colocated engine, or of a server's client."""

    MARKERS = auto()
    SETTINGS = auto()
    PROMPTS = auto()


class Sampling(IntEnum):
    """`_generate_single_turn`."""

    TICKETS_FOR_IMAGE_LISTS = auto()


class Building(IntEnum):
    """A model's `__init__`."""

    PAD_ID = auto()


class Distributing(IntEnum):
    """`Trainer._wrap_model`."""

    EXPERTS = auto()


class Server(IntEnum):
    """uvicorn's `Config`, in the process of `trl vllm-serve`."""

    HEADERS = auto()


class Merger(IntEnum):
    """`inputs_merger`."""

    BLOCKS = auto()


class Tools(IntEnum):
    """`_tool_call_loop`."""

    OTHER_RANKS = auto()
    IMAGE_LOADING = auto()
    TICKETS = auto()


class Rewards(IntEnum):
    """`_calculate_rewards`."""

    CONTEXT = auto()
    EDITED_IMAGES = auto()  # of the rows that the model was shown
    CELLS_AS_WRITTEN = auto()
    PLAIN_IDS = auto()
    UNSCORED = auto()


class Batches(IntEnum):
    """`_prepare_inputs`, which starts a rollout and cuts it into micro-batches."""

    COUNT_ONCE = auto()
    SHARED_PROMPT = auto()
    GROUPED_ROWS = auto()


class Loss(IntEnum):
    """`compute_loss`."""

    ACCUMULATION = auto()
    SHARDED_HEAD = auto()
    DETACHED_CASTS = auto()
    HEAD_DEVICE = auto()
    STATISTICS = auto()
    BLANK_MEDIA = auto()
    BALANCING_LOSS = auto()
    DENOMINATOR = auto()
    LATER_IMAGES = auto()
    SLIDING_COMPLETIONS = auto()
    SHARED_PROMPT = auto()
    ZERO_ADVANTAGES = auto()
    FREE_ENCODINGS = auto()
    FREE_FRAMES = auto()


class Scoring(IntEnum):
    """`_get_per_token_logps_and_entropies` and `_get_last_hidden_state`. Each `split` gives the same chunks."""

    MASKED_IMAGES = auto()
    TICKETS = auto()
    DEFAULT_INPUTS = auto()
    PIXELS_BY_ROW = auto()
    TEXT_ONLY_ROWS = auto()
    SECOND_BOS = auto()
    STATISTICS = auto()
    SHARING = auto()
    SHARED_PROMPT = auto()  # before the blank row, so that it counts the real ones
    BLANK_ROW = auto()
    BALANCING_LOSS = auto()
    SHARED_TOWER = auto()


class Forward(IntEnum):
    """The `forward` or `__call__` of a model or a layer. Each fix may read what the earlier ones wrote."""

    SHARED_TOWER = auto()
    TICKETS = auto()
    TOWER_TWICE = auto()
    FEATURES_DEVICE = auto()
    ROTARY = auto()
    IMAGE_COUNTS = auto()
    TOWER_FEATURES = auto()
    CACHE = auto()
    TOKEN_TYPES = auto()
    PREFIX_LABELS = auto()
    STALE_OFFSETS = auto()
    POSITIONS = auto()
    PATCH_POSITIONS = auto()
    PACK_POSITIONS = auto()
    PACK_CACHE = auto()
    PACK_MASK = auto()
    FLASH_TOWER = auto()
    TOWER_MASK = auto()
    TEXT_EMBEDDINGS = auto()  # embeddings come late, since they take the ids' place
    IMAGE_EMBEDDINGS = auto()
    VIDEO_EMBEDDINGS = auto()
    SHARED_KEYS = auto()
    LEFT_PADDING = auto()
    ATTENTION_SCALE = auto()
    ROUTER_GRADIENTS = auto()
    ALIGNED_LABELS = auto()
    ATTENTION_OUTPUTS = auto()


class Collator(IntEnum):
    """`torch_call` of the collators of SFT, DPO and KTO."""

    STORED_ROWS = auto()
    IMAGE_LOADING = auto()
    VIDEO_FILES = auto()
    BAD_ROWS = auto()
    LABELS = auto()
    MEDIA = auto()
    TICKETS = auto()


class Flash(IntEnum):
    """`_flash_attention_forward`."""

    WINDOW = auto()
    PADDING = auto()
    PRECISION = auto()
    PACKS = auto()


class FusedHead(IntEnum):
    """`add_fused_lm_head`."""

    DEVICE = auto()
    OWN_HEAD = auto()


class RopeIndex(IntEnum):
    """`get_rope_index`."""

    IMAGES = auto()
    VIDEOS = auto()


class InputHooks(IntEnum):
    """`enable_input_require_grads`."""

    HOOK_LEAK = auto()
    FROZEN_TOWER = auto()
    WHO_ASKED = auto()  # innermost, so that the others know the new hooks


class Mask(IntEnum):
    """transformers' builders of attention masks."""

    IMAGE_LAYERS = auto()


class Cell(IntEnum):
    """`decode_example` of a feature of `datasets`."""

    VIDEO = auto()


class Dataset(IntEnum):
    """`_prepare_dataset` of SFT, DPO and KTO."""

    IDS_AS_LISTS = auto()
    ONE_BOS = auto()


class Constructor(IntEnum):
    """`Trainer.__init__`, and that of each of TRL's trainers."""

    WHAT_ACTED = auto()
    GIVEN_DATASET = auto()
    ASSISTANT_ONLY = auto()
    MEDIA = auto()
    BALANCING_LOSS = auto()
    OWN_HEAD = auto()
    PACKS = auto()
    COVERAGE = auto()
    VERIFY = auto()


class Run(IntEnum):
    """`Trainer.train`, and the events that begin and end a run. A later hook on a step encloses an earlier one."""

    CATCH_UP = auto()
    VERIFY = auto()
    MOVED_TARGETS = auto()
    COVERAGE = auto()
    WATCH = auto()
    WHAT_ACTED = auto()
