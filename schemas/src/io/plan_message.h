// Between a plan and its Protobuf message.
#pragma once

#include <string>

#include "ppc/schemas/plan.h"

namespace ppc {

Plan FromMessage(const v1::Plan& message);
void ToMessage(const Plan& plan, v1::Plan& message);

// The message's binary form. It never holds more than one rank's operations as messages.
std::string SerializePlan(const Plan& plan);

}  // namespace ppc
