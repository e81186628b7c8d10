/* Whether the pieces of a resume fit its checkpoint. A load may take any part of a checkpoint, but
 * a job that resumes from less than it saved goes on from a state that it never had. */
#ifndef ENGINE_LOAD_RESUME_FIT_H
#define ENGINE_LOAD_RESUME_FIT_H

#include <chunkpoint/chunkpoint.h>

enum {
    RESUME_FIT_FLAGS = CKPT_RESUME_ALLOW_SHORTER | CKPT_RESUME_ALLOW_UNUSED
};

/* Collective over the run that opened the checkpoint. It reads no storage and changes no piece. */
int resume_fit_check(ckpt_checkpoint *checkpoint, const ckpt_resume_options *options);

#endif
