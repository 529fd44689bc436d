//! What the ranks of a group share. Nothing here launches a kernel.
