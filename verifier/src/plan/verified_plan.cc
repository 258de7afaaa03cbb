#include <fmt/format.h>

#include "ppc/verifier/verify.h"

namespace ppc {

VerifiedPlan::VerifiedPlan(std::shared_ptr<const v1::Plan> plan, Job job, std::vector<Tuple> types)
    : plan_(std::move(plan)),
      job_(std::make_shared<const Job>(std::move(job))),
      types_(std::make_shared<const std::vector<Tuple>>(std::move(types))) {}

// FNV-1a over the binary form of the parts, which have no maps and so only one such form. It
// guards against mistakes, not against forgery.
std::string VerifiedPlan::Digest() const {
  uint64_t hash = 0xcbf29ce484222325;
  const auto add = [&](std::string_view part, const google::protobuf::Message& message) {
    const std::string bytes = message.SerializeAsString();
    for (const char byte : fmt::format("{} {} {}", part, bytes.size(), bytes)) {
      hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
    }
  };
  add("model", plan_->model());
  for (const v1::Stage& stage : plan_->stages()) add("stage", stage);
  for (const v1::TupleType& type : plan_->types()) add("type", type);
  for (const v1::Program* program :
       {&plan_->train(), &plan_->norm(), &plan_->eval(), &plan_->eval_end()}) {
    add("program", *program);
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace ppc
