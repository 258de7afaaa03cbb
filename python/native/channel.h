// One of an executor's groups, for Python's process groups. Each call ends as Transfer::Wait does.
#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "calls.h"

namespace ppc::python {

struct Channel {
  struct BetweenSteps {
    std::vector<int> ranks;
    bool of_plan;  // see Carrier
  };

  std::weak_ptr<Executor> executor;
  std::variant<Group, BetweenSteps> members;
};

void BindChannel(py::module_& module);

}  // namespace ppc::python
