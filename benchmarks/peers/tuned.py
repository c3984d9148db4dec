"""What the PyTorch peers share: float16, channels last, CUDA graphs and `torch.compile`."""

import functools

import numpy as np
import torch

IS_CUDA = torch.cuda.is_available()
DEVICE = "cuda" if IS_CUDA else "cpu"
if IS_CUDA:  # Setting it costs a little in every call.
    torch.set_default_device(DEVICE)
torch.backends.cudnn.benchmark = True
LOSS_SCALE = 1024.0
IMAGENET_MEAN, IMAGENET_STD = 255 * torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def to_tensor(array):
    return torch.tensor(np.asarray(array)).float()


def flatten_tree(tree, prefix=""):
    """Returns a tree's leaves by their slash-separated paths."""
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    subtrees = (flatten_tree(subtree, f"{prefix}{key}/") for key, subtree in tree.items())
    return {path: leaf for subtree in subtrees for path, leaf in subtree.items()}


def convert_convolution(kernel):
    """From `(*window, inputs, outputs)`."""
    axes = range(kernel.ndim - 2)
    layout = torch.channels_last if len(axes) == 2 else torch.contiguous_format
    return to_tensor(kernel).permute(-1, -2, *axes).contiguous(memory_format=layout)


def normalize_images(images, dtype):
    """As for ImageNet, and channels last."""
    return ((images - IMAGENET_MEAN) / IMAGENET_STD).to(dtype).permute(0, 3, 1, 2)


def capture_graph(function, example):
    """Returns `function` as a CUDA graph for inputs like `example`. Calls reuse one output."""
    static_input, graph, stream = example.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function(static_input)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        static_output = function(static_input)

    def replay(x):
        static_input.copy_(x)
        graph.replay()
        return static_output

    return replay


@functools.cache
def compile_function(function):
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(function, dynamic=False)


@functools.cache
def get_upload_stream():
    return torch.cuda.Stream()


def upload(array):
    """On a stream of its own, so that the copy overlaps the previous batch's kernels."""
    if not IS_CUDA:
        return torch.from_numpy(array)
    with torch.cuda.stream(get_upload_stream()):
        tensor = torch.from_numpy(array).to(DEVICE)  # Blocks until the copy is complete.
    tensor.record_stream(torch.cuda.current_stream())
    return tensor


class TunedPeer:
    """A subclass fills `state`, sets `batch_size`, and defines `score(state, x)` statically."""

    def __init__(self, spec, compile=False):
        self.method, self.schedule, self.compile = spec["method"], spec["schedule"], compile
        self.state, self.graphs, self.optimizer = {}, {}, None
        dtype = (self.method if spec["features"]["name"] == "none" else spec["features"])["dtype"]
        if dtype == "auto":
            dtype = "float16" if IS_CUDA else "float32"
        self.dtype = getattr(torch, dtype)
        # Tensor cores where fsjax uses them, and otherwise full float32.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    def __getstate__(self):
        return vars(self) | {"graphs": {}, "optimizer": None}

    def optimize(self, function):
        return compile_function(function) if self.compile else function

    @torch.no_grad()
    def update_state(self, tensors):
        """Copies in place where it can, since a CUDA graph reads fixed addresses."""
        for name, tensor in tensors.items():
            if name in self.state and self.state[name].shape == tensor.shape:
                self.state[name].copy_(tensor)
            else:
                self.state[name] = tensor.clone()
                self.graphs.clear()

    def replay(self, function, x):
        """Computes `function(self.state, x)`, from a CUDA graph on a GPU."""
        if not IS_CUDA:
            return function(self.state, x)
        if (key := (function, x.shape)) not in self.graphs:
            self.graphs[key] = capture_graph(functools.partial(function, self.state), x)
        return self.graphs[key](x)

    @torch.no_grad()
    def map_batches(self, function, x):
        """`x` is a NumPy array or a tensor."""
        batches = (x[i : i + self.batch_size] for i in range(0, len(x), self.batch_size))
        batches = map(upload, batches) if isinstance(x, np.ndarray) else batches
        return torch.cat([self.replay(self.optimize(function), x).clone() for x in batches])

    def decision_function(self, x):
        return self.map_batches(self.score, x).cpu().numpy()

    def train(self, loss, initial_params, x, extra_count=0):
        """Fused Adam over shuffled batches, each with `extra_count` examples of the next."""
        self.update_state(initial_params)
        self.loss, batch_size = loss, self.schedule["batch_size"]
        if self.optimizer is None:
            self.optimizer = torch.optim.Adam(
                [self.state[name].requires_grad_() for name in initial_params],
                self.schedule["learning_rate"],
                weight_decay=self.schedule["weight_decay"],
                fused=True,
                capturable=IS_CUDA,
            )
            if self.dtype == torch.float16:
                self.optimizer.grad_scale = torch.tensor(LOSS_SCALE)
                self.optimizer.found_inf = torch.tensor(0.0)
        if moments := [x for state in self.optimizer.state.values() for x in state.values()]:
            torch._foreach_zero_(moments)
        for _ in range(self.schedule["epochs"]):
            order = torch.randperm(len(x))
            shuffled = x[torch.cat([order, order[:extra_count]])]
            for first in range(0, len(x), batch_size):
                self.replay(self.run_step, shuffled[first : first + batch_size + extra_count])

    def run_step(self, state, batch):
        self.optimizer.zero_grad()
        with torch.autocast(DEVICE, self.dtype, self.dtype != torch.float32, cache_enabled=False):
            loss = self.optimize(self.loss)(state, batch)
        (loss * LOSS_SCALE if self.dtype == torch.float16 else loss).backward()
        self.optimizer.step()

    def synchronize(self):
        if IS_CUDA:
            torch.cuda.synchronize()
        return self
