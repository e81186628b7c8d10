/* Trains a small network with Adam, checkpoints it in the background, and resumes where it stopped.
 *
 *     train STORE RESULT [KILL_STEP]
 *
 * The network learns the surface z = sin(3x) cos(3y). Its last state is written to the file RESULT.
 * At KILL_STEP the process dies of SIGKILL, as a preempted job would; run it again to carry on. */
#include <chunkpoint/chunkpoint.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    HIDDEN = 64,
    BATCH = 64,
    STEPS = 2000,
    SAVE_EVERY = 200
};

/* ---- The model ---- */

/* Two hidden layers. The last column of each row is its bias. */
typedef union network {
    struct {
        float first[HIDDEN][3], second[HIDDEN][HIDDEN + 1], last[HIDDEN + 1];
    };
    float all[HIDDEN * 3 + (HIDDEN + 1) * (HIDDEN + 1)];
} network;

/* All that the next step depends on. Leave out any of it, and a resumed run drifts. */
static struct {
    uint64_t rng;
    network weights, adam_m, adam_v;
} state;

/* From -1 to 1. */
static float uniform(uint64_t *rng)
{
    *rng = *rng * 6364136223846793005U + 1442695040888963407U;
    return (float)(*rng >> 40) / (1 << 23) - 1;
}

static float neuron(const float *row, const float *inputs, int count)
{
    float sum = row[count];
    for (int i = 0; i < count; i++)
        sum += row[i] * inputs[i];
    return sum;
}

static void add_gradient(float *row, const float *inputs, int count, float error)
{
    for (int i = 0; i < count; i++)
        row[i] += error * inputs[i];
    row[count] += error;
}

/* Draws a point and returns the squared error there, adding to `gradient` unless it is NULL. */
static float sample(uint64_t *rng, network *gradient)
{
    const network *net = &state.weights;
    float point[2], a[HIDDEN], b[HIDDEN], a_error[HIDDEN] = {0};
    point[0] = uniform(rng);
    point[1] = uniform(rng);
    for (int i = 0; i < HIDDEN; i++)
        a[i] = tanhf(neuron(net->first[i], point, 2));
    for (int i = 0; i < HIDDEN; i++)
        b[i] = tanhf(neuron(net->second[i], a, HIDDEN));
    float error = neuron(net->last, b, HIDDEN) - sinf(3 * point[0]) * cosf(3 * point[1]);
    if (!gradient)
        return error * error;

    add_gradient(gradient->last, b, HIDDEN, error);
    for (int i = 0; i < HIDDEN; i++) {
        float b_error = error * net->last[i] * (1 - b[i] * b[i]);
        add_gradient(gradient->second[i], a, HIDDEN, b_error);
        for (int j = 0; j < HIDDEN; j++)
            a_error[j] += b_error * net->second[i][j];
    }
    for (int i = 0; i < HIDDEN; i++)
        add_gradient(gradient->first[i], point, 2, a_error[i] * (1 - a[i] * a[i]));
    return error * error;
}

static void initialise(void)
{
    state.rng = 1;
    for (size_t i = 0; i < sizeof(network) / sizeof(float); i++)
        state.weights.all[i] = uniform(&state.rng) / 4;
}

static void train_step(int64_t step)
{
    network gradient = {0};
    for (int i = 0; i < BATCH; i++)
        sample(&state.rng, &gradient);

    float rate = 0.005F * sqrtf(1 - powf(0.999F, step)) / (1 - powf(0.9F, step));
    for (size_t i = 0; i < sizeof(network) / sizeof(float); i++) {
        float g = gradient.all[i] / BATCH;
        float m = state.adam_m.all[i] = 0.9F * state.adam_m.all[i] + 0.1F * g;
        float v = state.adam_v.all[i] = 0.999F * state.adam_v.all[i] + 0.001F * g * g;
        state.weights.all[i] -= rate * m / (sqrtf(v) + 1e-8F);
    }
}

static double validation_loss(void)
{
    uint64_t same_points = 2;
    double sum = 0;
    for (int i = 0; i < 1000; i++)
        sum += sample(&same_points, NULL);
    return sum / 1000;
}

/* ---- Checkpointing ---- */

#define TENSOR(label, memory, type, ...)                                                       \
    {                                                                                          \
        .struct_size = sizeof(ckpt_piece), .name = (label), .data = (memory), .dtype = (type), \
        .shape = (const int64_t[]){__VA_ARGS__},                                               \
        .ndim = sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)                             \
    }

/* One description of the state serves for both saving and loading. */
static const ckpt_piece pieces[] = {
    TENSOR("model.first", state.weights.first, CKPT_F32, HIDDEN, 3),
    TENSOR("model.second", state.weights.second, CKPT_F32, HIDDEN, HIDDEN + 1),
    TENSOR("model.last", state.weights.last, CKPT_F32, HIDDEN + 1),
    TENSOR("adam.m", state.adam_m.all, CKPT_F32, sizeof(network) / sizeof(float)),
    TENSOR("adam.v", state.adam_v.all, CKPT_F32, sizeof(network) / sizeof(float)),
    TENSOR("rng", &state.rng, CKPT_U64, 1),
};

static void check(int status)
{
    if (status != CKPT_OK) {
        fprintf(stderr, "train: %s\n", ckpt_error_message());
        exit(1);
    }
}

static ckpt_run *open_run(const char *address)
{
    static const ckpt_rule keep[] = {
        {sizeof(ckpt_rule), .kind = CKPT_KEEP_LAST, .count = 2},
        {sizeof(ckpt_rule), .kind = CKPT_KEEP_LOWEST, .count = 3, .metric = "val_loss"},
    };
    ckpt_run_options options = CKPT_RUN_OPTIONS_INIT;
    options.rules = keep;
    options.rule_count = 2;
    options.every_steps = SAVE_EVERY;

    ckpt_store *store;
    ckpt_run *run;
    check(ckpt_store_open(&store, address, NULL));
    check(ckpt_run_open(&run, store, "surface", &options));
    ckpt_store_close(store); /* the run keeps it open */
    return run;
}

/* Returns the last step that has been done, which for a new run is 0. */
static int64_t resume(ckpt_run *run)
{
    ckpt_resume_options options = CKPT_RESUME_OPTIONS_INIT;
    options.pieces = pieces;
    options.piece_count = sizeof pieces / sizeof *pieces;

    ckpt_checkpoint *resumed;
    check(ckpt_run_resume(&resumed, run, &options));
    int64_t step = resumed ? ckpt_checkpoint_info(resumed)->step : 0;
    ckpt_checkpoint_close(resumed);
    return step;
}

/* Returns once the state is copied. Should the write fail, the next save or the close says so. */
static void save(ckpt_run *run, int64_t step, double loss)
{
    ckpt_save_options options = CKPT_SAVE_OPTIONS_INIT;
    options.metrics = &(ckpt_metric){"val_loss", loss};
    options.metric_count = 1;

    ckpt_save *pending;
    check(ckpt_save_begin(&pending, run, step, &options));
    check(ckpt_save_add(pending, pieces, sizeof pieces / sizeof *pieces));
    check(ckpt_save_submit(NULL, pending));
}

static int write_result(const char *path)
{
    FILE *file = fopen(path, "wb");
    size_t written = file ? fwrite(&state, sizeof state, 1, file) : 0;
    if (file && fclose(file) == 0 && written == 1)
        return 0;
    perror(path);
    return 1;
}

int main(int argc, char **argv)
{
    if (argc != 3 && argc != 4) {
        fputs("usage: train STORE RESULT [KILL_STEP]\n", stderr);
        return 2;
    }
    int64_t kill_step = argc == 4 ? strtoll(argv[3], NULL, 10) : 0;
    setvbuf(stdout, NULL, _IOLBF, 0);

    initialise();
    ckpt_run *run = open_run(argv[1]);
    int64_t step = resume(run);
    printf("step %4" PRId64 "  val_loss %.5f  %s\n", step, validation_loss(),
           step ? "resumed" : "new run");

    while (++step <= STEPS) {
        train_step(step);
        if (step == kill_step)
            raise(SIGKILL);

        unsigned due;
        check(ckpt_run_due(&due, run, step));
        if (due) {
            double loss = validation_loss();
            save(run, step, loss);
            printf("step %4" PRId64 "  val_loss %.5f  saving\n", step, loss);
        }
    }
    check(ckpt_run_close(run)); /* waits until the last save is durable */
    return write_result(argv[2]);
}
