/* CUDA fails: the error is clear, the store stays whole, and the library works again afterwards. */
#include "tests/gpu/support/races.h"
#include "tests/support/upkeep.h"

#include <pthread.h>
#include <unistd.h>

static struct rig on;
static ckpt_piece host[2], live[2];

/* Step 1 is from host memory, so the library has yet to take anything of the GPU. */
static void set_up(size_t size, int64_t timeout_ms)
{
    on = rig_open((ckpt_store_options){.timeout_ms = timeout_ms});
    for (size_t i = 0; i < 2; i++) {
        host[i] = fixture_tensor(i ? "moments" : "weights", size, i);
        live[i] = card_piece(host[i], on.stream);
    }
    live[1].flags |= CKPT_PIECE_DEFERRED;
    expect_ok(ckpt_run_save(on.run, 1, host, 2, NULL));
}

/* As training would, it goes on to change the state whatever the fence says. */
static int save(int64_t step)
{
    ckpt_op *op;
    TRY(fixture_submit(&op, on.run, step, live, 2));
    cudaMemsetAsync(live[0].data, 0, live[0].size, on.stream);
    ckpt_run_fence(on.run, on.stream);
    cudaMemsetAsync(live[1].data, 0, live[1].size, on.stream);
    return fixture_finish(op);
}

static int load(int64_t step)
{
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_checkpoint_open(&checkpoint, on.store, scratch_format("run@%d", (int)step)));
    struct failure result = {0};
    failure_keep(&result, ckpt_checkpoint_load(checkpoint, live, 2));
    ckpt_checkpoint_close(checkpoint);
    return failure_raise(&result);
}

static void expect_loaded(void)
{
    for (size_t i = 0; i < 2; i++)
        cr_assert(card_holds(live[i].data, host[i].data, host[i].size));
}

static void expect_recovery(const char *steps)
{
    doubles()->repair();
    cudaGetLastError();
    expect_text(fixture_steps(on.store, "run"), steps);
    expect_ok(load(1));
    expect_loaded();
    expect_ok(save(3));
    expect_ok(fixture_compare(on.store, "run@3", host, 2));
    expect_ok(ckpt_run_close(on.run));
    ckpt_store_close(on.store);
    expect_all_released();
    expect_whole_and_clean(on.folder);
    scratch_remove(scratch_path(on.folder));
}

/* Returns whether the call failed. */
static bool check_outcome(int status, bool fatal)
{
    if (status != CKPT_OK)
        expect_error(status, CKPT_EDEVICE, "CUDA error");
    const char *struck = doubles()->struck();
    if (!fatal && !(struck && strcmp(struck, "cudaEventQuery") == 0))
        expect_cuda(cudaGetLastError());
    return status != CKPT_OK;
}

static void sweep(bool loads, bool fatal)
{
    unsigned failures = 0;
    bool struck = true;
    for (unsigned skip = 0; struck; skip++) {
        set_up(40 * KIB, 0);
        if (loads)
            card_spoil(&live[0]);
        doubles()->plan_fault((struct double_fault){.skip = skip, .fatal = fatal});
        bool failed = check_outcome(loads ? load(1) : save(2), fatal);
        struck = doubles()->struck();
        failures += failed;
        cr_assert(struck || !failed);
        if (!failed && !loads)
            expect_ok(fixture_compare(on.store, "run@2", host, 2));
        if (!failed && loads)
            expect_loaded();
        expect_recovery(failed || loads ? "1" : "1 2");
    }
    cr_assert_geq(failures, 10);
}

Test(faults, any_call_of_a_save_may_fail)
{
    sweep(false, false);
}

Test(faults, any_call_of_a_load_may_fail)
{
    sweep(true, false);
}

Test(faults, the_gpu_may_die_at_any_call_of_a_save)
{
    sweep(false, true);
}

Test(faults, the_gpu_may_die_at_any_call_of_a_load)
{
    sweep(true, true);
}

Test(faults, handles_close_after_the_gpu_has_died)
{
    set_up(MIB, 0);
    expect_ok(load(1));
    doubles()->plan_fault((struct double_fault){.call = "cudaMemcpy", .skip = 1, .fatal = true});
    expect_error(save(2), CKPT_EDEVICE, "CUDA error");
    expect_error(load(1), CKPT_EDEVICE, "CUDA error");
    expect_ok(ckpt_run_save(on.run, 3, host, 2, NULL));
    expect_ok(ckpt_run_close(on.run));
    ckpt_store_close(on.store);
    expect_whole_and_clean(on.folder);
}

Test(faults, saves_and_loads_go_on_if_pinning_is_refused)
{
    char warning[200];
    set_up(3 * MIB, 0);
    doubles()->plan_fault((struct double_fault){.call = "cudaHostRegister", .lasts = true});
    expect_ok(save(2));
    expect_ok(load(2));
    expect_loaded();
    cr_assert_eq(doubles()->counts().pins.made, 0);
    cr_assert(ckpt_store_next_warning(on.store, warning, sizeof warning));
    cr_assert(strstr(warning, "refused to pin") && strstr(warning, "staging_bytes"));
    expect_recovery("1 2");
}

Test(faults, there_is_no_driver_at_first)
{
    doubles()->remove_driver();
    expect_error(ckpt_device_check(), CKPT_EDEVICE, "no NVIDIA driver");
    doubles()->repair();
    expect_ok(ckpt_device_check());
}

Test(faults, a_pointer_of_another_device)
{
    set_up(KIB, 0);
    ckpt_piece own = live[1];
    expect_cuda(cudaSetDevice(1));
    live[1].data = card_memory(host[1].data, host[1].size);
    expect_cuda(cudaSetDevice(0));
    expect_error(save(2), CKPT_EINVAL, "on GPU 1, but the current device is GPU 0");
    expect_error(load(1), CKPT_EINVAL, "moments");
    live[1] = own;
    expect_recovery("1");
}

Test(faults, a_stream_of_another_device)
{
    set_up(KIB, 0);
    expect_cuda(cudaSetDevice(1));
    live[0].device_stream = live[1].device_stream = card_stream();
    expect_cuda(cudaSetDevice(0));
    expect_error(save(2), CKPT_EDEVICE, "on the stream");
    expect_error(load(1), CKPT_EDEVICE, "on the stream");
    live[0].device_stream = live[1].device_stream = on.stream;
    expect_recovery("1");
}

Test(faults, a_piece_that_runs_past_its_allocation)
{
    set_up(KIB, 0);
    live[0].data = (uint8_t *)live[0].data + 1;
    expect_error(save(2), CKPT_EDEVICE, "cannot copy");
    expect_error(load(1), CKPT_EDEVICE, "cannot copy");
    live[0].data = (uint8_t *)live[0].data - 1;
    expect_recovery("1");
}

/* The copies that were given up on still run later, into memory that must still be there. */
Test(faults, a_gpu_that_hangs_gives_a_timeout)
{
    set_up(KIB, 0);
    expect_ok(ckpt_run_close(on.run));
    ckpt_store *hasty = fixture_store_with(on.folder, (ckpt_store_options){.timeout_ms = 1000});
    ckpt_run *run = fixture_run(hasty, "run");
    doubles()->hang_after(0);
    expect_error(ckpt_run_save(run, 2, live, 2, NULL), CKPT_ETIMEDOUT, "");
    expect_error(card_compare(&(struct rig){.store = hasty, .stream = on.stream}, "run@1", host, 2),
                 CKPT_ETIMEDOUT, "the GPU did not answer");
    ckpt_run_close(run);
    ckpt_store_close(hasty);
    doubles()->repair();
    expect_cuda(cudaDeviceSynchronize());
    expect_text(fixture_steps(on.store, "run"), "1");
    expect_ok(card_compare(&on, "run@1", host, 2));
    ckpt_store_close(on.store);
}

static void *open_gate_once_struck(void *arg)
{
    while (!doubles()->struck())
        usleep(1000);
    gate_open();
    return arg;
}

Test(faults, a_fence_that_cannot_wait_holds_the_caller_and_the_save_is_sound)
{
    set_up(KIB, 0);
    live[0].flags |= CKPT_PIECE_DEFERRED;
    ckpt_op *op;
    gate_close(on.stream);
    expect_ok(fixture_submit(&op, on.run, 2, live, 2));
    doubles()->plan_fault((struct double_fault){.call = "cudaStreamWaitEvent"});
    pthread_t opener;
    cr_assert_eq(pthread_create(&opener, NULL, open_gate_once_struck, NULL), 0);
    expect_error(ckpt_run_fence(on.run, on.stream), CKPT_EDEVICE, "cannot make a stream wait");
    cr_assert_eq(doubles()->counts().copied_bytes, 2 * KIB);
    pthread_join(opener, NULL);
    expect_ok(fixture_finish(op));
    expect_ok(fixture_compare(on.store, "run@2", host, 2));
    live[0].flags &= ~(uint32_t)CKPT_PIECE_DEFERRED;
    expect_recovery("1 2");
}
