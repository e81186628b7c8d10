#include "tests/simulation/tally.h"

#include "base/memory.h"

#include <stdio.h>

static struct {
    const char *text;
    unsigned long count;
} events[] = {
#define X(name, text) {text, 0},
    EVENTS(X) CLUSTER_EVENTS(X)
#undef X
};

void tally(enum event event, bool happens)
{
    events[event].count += happens;
}

bool tally_report(bool of_clusters)
{
    bool all = true;
    size_t end = of_clusters ? COUNT_OF(events) : NODES_SAVE;
    for (size_t i = of_clusters ? NODES_SAVE : 0; i < end; i++) {
        fprintf(stderr, "%9lu  %s\n", events[i].count, events[i].text);
        all &= events[i].count > 0;
    }
    return all;
}
