/* The backend of the simulated stores, and everything that goes wrong on the way to them. */
#ifndef TESTS_SIMULATION_STORE_H
#define TESTS_SIMULATION_STORE_H

#include "tests/simulation/site.h"

extern const char *const store_addresses[SITES];

enum {
    TIMEOUT_MS = 2000
};

/* Each mishap strikes one call in this many, or with 0 none. Appends to the log get more. */
struct weather {
    unsigned failure;      /* the call fails, having done nothing */
    unsigned lost_reply;   /* it takes effect, is not yet durable, and fails */
    unsigned late_arrival; /* it fails, and takes effect some time later */
    unsigned outage;       /* all of the process's calls fail for a while */
    unsigned stop;         /* the whole process is held up, perhaps past every timeout */
    unsigned crash;
    unsigned clock_jump;
    unsigned stale_lookup; /* of the appends that lose: the winner then reads as "not found" */
    int64_t latency;       /* the most, each way */
    int64_t listing_lag;   /* for which a listing may lack what another process has put */
};

/* Breaches of the backend's contract, which the simulation must notice. */
enum defect {
    NO_DEFECT,
    DEFECT_OVERWRITES,   /* put-if-absent replaces what is there */
    DEFECT_DROPS_PUTS,   /* a put is acknowledged and lost */
    DEFECT_DENIES_PUTS,  /* a put that took effect is reported as refused */
    DEFECT_SKIPS_SYNCS,  /* sync does nothing */
    DEFECT_KEEPS_PACKS,  /* remove leaves packs */
    DEFECT_FLIPS_BITS,   /* a pack is stored with a wrong bit */
    DEFECT_NEVER_ANSWERS /* a call ignores its deadline */
};

void store_register(enum defect flaw);
void store_set_weather(struct weather conditions);
const struct weather *store_weather(void);

/* Until then, the site refuses changes with CKPT_ENOSPACE or CKPT_EACCESS. */
void store_refuse(enum site where, int status, int64_t until);

/* Whether anything has gone wrong since the weather was set, which excuses a failure. */
bool store_is_troubled(void);
void store_note_trouble(const char *what);

#endif
