//! Sequences and state pools, which every recurrent layer has.
