// What the job's processes inherit, besides their files.
#pragma once

namespace ppc::tools {

// Throws ppc::Error if a process cannot have the address space that hollow tensors take.
void RequireAddressSpace();

// These change the calling process.
void SetJobVariables();
void SetJobLimits();
// After this, not even root can reach past the sandbox's mounts and namespaces.
void DropPrivileges();

}  // namespace ppc::tools
