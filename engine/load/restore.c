/* Loading a checkpoint into a job, with the ranks agreeing on the result of each step. */
#include "engine/load/restore.h"

int checkpoint_restore_together(ckpt_checkpoint *checkpoint, const ckpt_piece *pieces, size_t count,
                                int (*restore)(void *, ckpt_checkpoint *), void *arg)
{
    struct group *group = &checkpoint->run->group;
    TRY(ckpt_checkpoint_scatter(checkpoint, pieces, count));
    if (!restore)
        return CKPT_OK;
    ckpt_error_set(CKPT_EINVAL, "the restore function failed");
    return group_agree(group, restore(arg, checkpoint));
}
