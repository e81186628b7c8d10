/* The background thread ends whenever it has nothing to do, so an idle store has no threads. */
#include "engine/store/background.h"

#include "engine/store/catalog_sync.h"
#include "engine/store/gc.h"

static void *run_background(void *arg)
{
    ckpt_store *store = arg;
    pthread_mutex_lock(&store->lock);
    while (store->background_wanted) {
        store->background_wanted = false;
        pthread_mutex_unlock(&store->lock);
        if (!(store->options.flags & CKPT_STORE_READ_ONLY) &&
            gc_retired(store, &(struct meter){0}) != CKPT_OK)
            store_warn(store, "cleanup left something for later, or for `chunkpoint gc`: %s",
                       ckpt_error_message());
        catalog_sync_follow(store, CATALOG_SYNC_CHUNKS);
        pthread_mutex_lock(&store->lock);
    }
    store->background_busy = false;
    pthread_mutex_unlock(&store->lock);
    return NULL;
}

void background_wake(ckpt_store *store)
{
    pthread_mutex_lock(&store->lock);
    store->background_wanted = true;
    if (!store->background_busy) {
        background_finish(store);
        store->background_started =
            thread_start(&store->background, run_background, store) == CKPT_OK;
        store->background_busy = store->background_started;
    }
    pthread_mutex_unlock(&store->lock);
}
