#pragma once

#include <string_view>

namespace ppc {

// PyTorch's names, in the order of ActionKind.
inline constexpr std::string_view kActionNames[] = {"F",           "B",       "I",      "W",
                                                    "SEND_F",      "RECV_F",  "SEND_B", "RECV_B",
                                                    "REDUCE_GRAD", "UNSHARD", "RESHARD"};

}  // namespace ppc
