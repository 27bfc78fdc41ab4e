#pragma once

namespace cleave {

// Every wait, and every loop over batches, calls check_interrupt several times a second with no
// lock held. A check cancels the call by throwing; Python's runs the signal handlers.
void set_interrupt_check(void (*check)());
void check_interrupt();

}  // namespace cleave
