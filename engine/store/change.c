#include "engine/store/change.h"

#include "engine/store/background.h"
#include "engine/store/catalog_sync.h"

int store_amend(ckpt_store *store, bool appends, log_compose_fn compose, void *arg,
                const cancel_flag *cancel)
{
    int rc = appends && store_check_writable(store) == CKPT_OK
                 ? store_append(store, compose, arg, cancel)
                 : CKPT_EACCESS;
    if (rc == CKPT_OK)
        index_follow(store, INDEX_ROWS);
    return rc == CKPT_EACCESS || rc == CKPT_ENOSPACE
               ? log_pretend(&store->log, compose, arg, cancel)
               : rc;
}

void store_settle(ckpt_store *store)
{
    index_follow(store, INDEX_ROWS);
    janitor_wake(store);
}

int store_change(ckpt_store *store, log_compose_fn compose, void *arg, const cancel_flag *cancel)
{
    TRY(store_append(store, compose, arg, cancel));
    store_settle(store);
    return CKPT_OK;
}
