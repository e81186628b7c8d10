/* No GPU, driver or module. These need no card, so they also run on NVIDIA's own libraries where
 * there is none. */
#include "engine/gpu/gpu.h"
#include "tests/gpu/support/card.h"
#include "tests/support/upkeep.h"

#include <dlfcn.h>
#include <stdlib.h>

static void expect_only_host_pieces_to_work(int status, const char *words)
{
    fixture_in_memory();
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece host = fixture_tensor("w", KIB, 1), marked = host;
    marked.flags = CKPT_PIECE_DEVICE;
    expect_error(ckpt_device_check(), status, words);
    expect_error(ckpt_run_save(run, 1, &marked, 1, NULL), status, words);
    expect_ok(ckpt_run_save(run, 2, &host, 1, NULL));
    expect_ok(ckpt_run_fence(run, NULL));
    expect_error(fixture_compare(store, "run", &marked, 1), status, words);
    expect_text(fixture_steps(store, "run"), "2");
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
    expect_whole_and_clean("store");
}

Test(absent, no_device_or_no_driver)
{
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    bool has_driver = doubles() || dlopen("libcuda.so.1", RTLD_LAZY);
    expect_only_host_pieces_to_work(CKPT_EDEVICE,
                                    has_driver ? "no GPU can be used" : "no NVIDIA driver");
}

Test(absent, no_module)
{
    setenv("CHUNKPOINT_GPU_MODULE", "/nowhere/" GPU_MODULE_FILE, 1);
    expect_only_host_pieces_to_work(CKPT_EUNSUPPORTED, "the GPU module is missing");
}

Test(absent, nccl_has_every_function_that_the_module_needs)
{
    const struct nccl_calls *nccl;
    expect_ok(gpu_nccl(&nccl));
}
