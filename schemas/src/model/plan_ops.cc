#include "ppc/schemas/plan_ops.h"

#include <fmt/format.h>

#include "ppc/schemas/text.h"

namespace ppc {

std::string Describe(const v1::Op& op, const v1::Model& model) {
  if (const std::optional<Action> action = ActionOf(op)) return Describe(*action);
  switch (op.kind()) {
    case v1::Op::WAIT:
      return "the wait for " + Describe(SendEndedBy(op));
    case v1::Op::PROLOGUE:
      return "the prologue";
    case v1::Op::SUM_WEIGHTS:
      return "the sum of the loss weights";
    case v1::Op::REDUCE_TIE:
      return fmt::format("the reduction of tie {}", op.index());
    case v1::Op::REDUCE_LOSS:
      return "the loss reduction";
    case v1::Op::REDUCE_NORM:
      return "the norm reduction";
    case v1::Op::EPILOGUE:
      return "the epilogue";
    case v1::Op::COLLECTIVE: {
      const bool named = op.index() < static_cast<uint32_t>(model.collectives_size()) &&
                         !model.collectives(static_cast<int>(op.index())).name().empty();
      return "the collective " + Quoted(named
                                            ? model.collectives(static_cast<int>(op.index())).name()
                                            : fmt::format("#{}", op.index()));
    }
    default:
      return "an operation of no known kind";
  }
}

}  // namespace ppc
