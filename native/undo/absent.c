/* For an architecture whose system calls the undo log does not know. Nobody asks for one there. */
#include "../native.h"

#include <stdlib.h>

void start_under_recorder(const struct undo_options *, bool) { abort(); }
int take_listener(pid_t, int) { abort(); }
void answer_criu(int) { abort(); }
void record_restored(pid_t, int, uint64_t, bool) { abort(); }
void stop_recording(void) {}
