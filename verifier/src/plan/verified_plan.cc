#include <fmt/format.h>

#include "ppc/verifier/verify.h"

namespace ppc {

VerifiedPlan::VerifiedPlan(std::shared_ptr<const Plan> plan, Job job, std::vector<Tuple> types)
    : plan_(std::move(plan)),
      job_(std::make_shared<const Job>(std::move(job))),
      types_(std::make_shared<const std::vector<Tuple>>(std::move(types))) {}

// FNV-1a over the plan's parts, whose messages have no maps and so only one binary form. It guards
// against mistakes, not against forgery.
std::string VerifiedPlan::Digest() const {
  uint64_t hash = 0xcbf29ce484222325;
  const auto add = [&](std::string_view bytes) {
    for (const char byte : fmt::format("{} {}", bytes.size(), bytes)) {
      hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
    }
  };
  const auto add_messages = [&](const auto& messages) {
    add(fmt::to_string(messages.size()));
    for (const auto& message : messages) add(message.SerializeAsString());
  };
  const auto add_values = [&]<typename Value>(const std::vector<Value>& values) {
    static_assert(std::has_unique_object_representations_v<Value>);
    add({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)});
  };
  add(plan_->model.SerializeAsString());
  add_messages(plan_->stages);
  add_messages(plan_->types);
  add_messages(plan_->groups);
  add_messages(plan_->collectives);
  for (const std::vector<RankProgram>& program : plan_->programs) {
    for (const RankProgram& list : program) {
      add_values(list.slot_bytes);
      add_values(list.ops);
    }
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace ppc
