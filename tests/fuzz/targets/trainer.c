/* A trainer_state.json. Where it is plain JSON, its metrics are those that Jansson's tree holds. */
#include "engine/formats/trainer_state.h"
#include "tests/fuzz/harness/fuzz.h"

#include <jansson.h>

enum {
    STEP = 2
};

static void seed(struct buffer_list *seeds)
{
    seeds_add_text(seeds,
                   "{\"epoch\": 0.5, \"callbacks\": {\"a\": [null, true, \"b\", {}]}, "
                   "\"log_history\": [{\"loss\": 3, \"step\": 1}, {\"loss\": 1e-3, "
                   "\"step\": 2}, {\"step\": 2, \"flos\": 99999999999999999999, \"x\": []}]}");
    seeds_add_text(seeds, "\xef\xbb\xbf{\"best\": [-Infinity], \"log_history\": [{\"step\": 2, "
                          "\"loss\": NaN, \"grad_norm\": Infinity}]}");
}

static void compare(const struct metric_list *metrics, const json_t *history)
{
    json_t *expected = json_object(), *value;
    for (size_t i = 0; i < json_array_size(history); i++) {
        json_t *entry = json_array_get(history, i);
        const char *name;
        if (json_number_value(json_object_get(entry, "step")) == STEP)
            json_object_foreach (entry, name, value)
                if (json_is_number(value) && strcmp(name, "step") != 0)
                    json_object_set(expected, name, value);
    }
    require(metrics->count == json_object_size(expected));
    VEC_EACH (metric, metrics) {
        value = json_object_get(expected, metric->name);
        require(value && json_number_value(value) == metric->value);
    }
    json_decref(expected);
}

static bool run(ckpt_bytes input)
{
    struct metric_list metrics = {0};
    struct arena arena = {0};
    bool valid = trainer_state_metrics(&metrics, &arena, input.data, input.size, STEP) == CKPT_OK;
    json_t *tree = valid ? json_loadb(input.data, input.size, JSON_DECODE_INT_AS_REAL, NULL) : NULL;
    if (tree)
        compare(&metrics, json_object_get(tree, "log_history"));
    json_decref(tree);
    VEC_FREE(&metrics);
    arena_free(&arena);
    return valid;
}

const struct fuzz_target fuzz_trainer = {"trainer", seed, run};
