"""Environment variables that native libraries read at load time. The API server sets them for the engine process."""


def get_engine_environment(low_memory: bool) -> dict[str, str]:
    return {
        "GGML_NO_BACKTRACE": "1",  # a crash must end the process at once, not start a debugger
        # Huge pages speed up attention, which accesses the whole KV cache, but round up the size of every buffer.
        "GLIBC_TUNABLES": f"glibc.malloc.hugetlb={int(not low_memory)}",
    }
