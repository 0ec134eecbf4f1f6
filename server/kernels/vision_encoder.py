"""Runs the matmuls of a vision encoder on the custom GEMM. mtmd builds its graph anew for each media chunk."""

from collections.abc import Callable

from . import ggml
from .packed_weights import GraphInspector, PackedWeights

NodeVisitor = Callable[[int], None]


def pack_encoder(dry_run: Callable[[NodeVisitor], None], path: str, isa_name: str, thread_count: int) -> NodeVisitor:
    """Pack the layers of the projector at path, and return the visitor that must see each node of its later graphs.

    dry_run encodes one image, and calls its argument on each node before that node runs.
    """
    inspector, read_by_ggml = GraphInspector(), set[int]()

    def inspect_node(node_address: int) -> None:
        inspector.visit_node(node_address)
        node = ggml.view_tensor(node_address)
        x = ggml.view_tensor(node.src[1]) if node.op == ggml.MUL_MAT else None
        is_custom_gemm = x is not None and x.type == ggml.F32 and x.nb[0] == 4
        read_by_ggml.update(map(int, node.src[1:] if is_custom_gemm else node.src))
        node.op = ggml.NONE  # the result is not needed, and would take seconds

    dry_run(inspect_node)
    # Packing zeroes llama.cpp's copy, so only the layers are packed: images of every size use those in the same way.
    matrices = {
        matrix: name
        for matrix, name in inspector.matrices.items()
        if matrix not in read_by_ggml and name.startswith(b"v.blk.")
    }
    packed_weights = PackedWeights(isa_name, matrices, [path], thread_count)
    # With these sizes the hook leaves all attention to ggml.
    hook = packed_weights.create_hook(kv_cache_tokens=0, max_batch_tokens=1, thread_count=thread_count)

    def visit_node(node_address: int) -> None:
        hook.visit_node(node_address)
        hook.finish_batch()  # each node runs as a batch of its own

    return visit_node
