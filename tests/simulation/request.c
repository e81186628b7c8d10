#include "tests/simulation/request.h"

#include <string.h>

enum {
    MOST_REQUESTS = 512
};

const char *const run_names[RUNS] = {"first", "second"}, *const tag_names[TAGS] = {"good", "keep"};

static struct request requests[MOST_REQUESTS];
static int request_count;

void requests_begin(void)
{
    request_count = 0;
}

struct request *request_new(void)
{
    require(request_count < MOST_REQUESTS, "there are too many requests");
    int number = request_count++;
    requests[number] = (struct request){
        .tag = -1, .loss = (int)random_below(1000) * MOST_REQUESTS + number, .made_at = NEVER};
    return &requests[number];
}

struct request *request_with(const ckpt_metric *metrics, size_t count)
{
    require(count > 0 && strcmp(metrics->name, "loss") == 0, "a loss was dropped");
    return &requests[(int)metrics->value % MOST_REQUESTS];
}

int run_number(const char *name)
{
    return name && strcmp(name, run_names[1]) == 0;
}

int tag_number(const char *name)
{
    return strcmp(name, tag_names[1]) == 0;
}

struct keeping any_policy(void)
{
    struct keeping chosen = {.last = (int64_t)random_below(3)};
    chosen.lowest = one_in(3);
    chosen.every = one_in(6) ? 3 : 0;
    return chosen;
}

struct keeping keeping_of(struct policy policy)
{
    struct keeping keeping = {0};
    for (size_t i = 0; i < policy.count; i++) {
        const ckpt_rule *rule = &policy.rules[i];
        *(rule->kind == CKPT_KEEP_LAST     ? &keeping.last
          : rule->kind == CKPT_KEEP_LOWEST ? &keeping.lowest
                                           : &keeping.every) = rule->count;
    }
    return keeping;
}

bool keeping_equal(struct keeping a, struct keeping b)
{
    return memcmp(&a, &b, sizeof a) == 0;
}

size_t rules_of(ckpt_rule rules[3], struct keeping wanted)
{
    size_t count = 0;
    if (wanted.last)
        rules[count++] = (ckpt_rule){sizeof *rules, CKPT_KEEP_LAST, wanted.last, NULL, 0};
    if (wanted.lowest)
        rules[count++] = (ckpt_rule){sizeof *rules, CKPT_KEEP_LOWEST, wanted.lowest, "loss", 0};
    if (wanted.every)
        rules[count++] = (ckpt_rule){sizeof *rules, CKPT_KEEP_EVERY, wanted.every, NULL, 0};
    return count;
}
