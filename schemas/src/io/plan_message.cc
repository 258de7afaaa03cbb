#include "io/plan_message.h"

#include <algorithm>
#include <limits>

#include "ppc/schemas/files.h"

namespace ppc {
namespace {

template <typename Narrow>
Narrow Saturated(uint32_t value) {
  return static_cast<Narrow>(std::min<uint32_t>(value, std::numeric_limits<Narrow>::max()));
}

RankProgram Read(const v1::RankProgram& message) {
  RankProgram list{{message.slot_bytes().begin(), message.slot_bytes().end()}};
  list.ops.reserve(message.ops_size());
  for (const v1::Op& op : message.ops()) {
    list.ops.push_back({Op::Kind{Saturated<uint8_t>(op.kind())},
                        Op::Direction{Saturated<uint8_t>(op.direction())},
                        Saturated<uint16_t>(op.stage()), Saturated<uint16_t>(op.peer()),
                        Saturated<uint16_t>(op.index()), op.microbatch(), op.type(), op.slot()});
  }
  return list;
}

void Write(const RankProgram& list, v1::RankProgram& message) {
  message.mutable_slot_bytes()->Add(list.slot_bytes.begin(), list.slot_bytes.end());
  message.mutable_ops()->Reserve(static_cast<int>(list.ops.size()));
  for (const Op& op : list.ops) {
    v1::Op& written = *message.add_ops();
    written.set_kind(static_cast<v1::Op::Kind>(op.kind));
    written.set_stage(op.stage);
    written.set_microbatch(op.microbatch);
    written.set_direction(static_cast<v1::Op::Direction>(op.direction));
    written.set_peer(op.peer);
    written.set_type(op.type);
    written.set_slot(op.slot);
    written.set_index(op.index);
  }
}

v1::Program& ProgramOf(v1::Plan& message, Role role) {
  if (role == Role::kTrain) return *message.mutable_train();
  if (role == Role::kNorm) return *message.mutable_norm();
  return role == Role::kEval ? *message.mutable_eval() : *message.mutable_eval_end();
}

void WriteAllButPrograms(const Plan& plan, v1::Plan& message) {
  message.set_format(std::string(kPlanFormat));
  message.set_version(kFormatVersion);
  *message.mutable_model() = plan.model;
  message.mutable_stages()->Add(plan.stages.begin(), plan.stages.end());
  message.mutable_types()->Add(plan.types.begin(), plan.types.end());
  message.mutable_groups()->Add(plan.groups.begin(), plan.groups.end());
  message.mutable_collectives()->Add(plan.collectives.begin(), plan.collectives.end());
  *message.mutable_source() = plan.source;
}

}  // namespace

Plan FromMessage(const v1::Plan& message) {
  Plan plan{.model = message.model(),
            .stages = {message.stages().begin(), message.stages().end()},
            .types = {message.types().begin(), message.types().end()},
            .groups = {message.groups().begin(), message.groups().end()},
            .collectives = {message.collectives().begin(), message.collectives().end()},
            .source = message.source()};
  auto lists = plan.programs.begin();
  for (const v1::Program* program :
       {&message.train(), &message.norm(), &message.eval(), &message.eval_end()}) {
    for (const v1::RankProgram& list : program->ranks()) lists->push_back(Read(list));
    ++lists;
  }
  return plan;
}

void ToMessage(const Plan& plan, v1::Plan& message) {
  WriteAllButPrograms(plan, message);
  for (const Role role : kRoles) {
    for (const RankProgram& list : plan.program(role))
      Write(list, *ProgramOf(message, role).add_ranks());
  }
  message.set_complete(true);
}

// Protobuf merges messages that follow each other, so the parts can be written one at a time.
std::string SerializePlan(const Plan& plan) {
  v1::Plan part;
  WriteAllButPrograms(plan, part);
  std::string bytes = part.SerializeAsString();
  size_t operations = 0;
  for (const RankProgram& list : plan.program(Role::kTrain)) operations += list.ops.size();
  bytes.reserve(bytes.size() + operations * sizeof(Op));  // Growing would copy it several times.
  for (const Role role : kRoles) {
    part.Clear();
    v1::RankProgram& reused = *ProgramOf(part, role).add_ranks();
    for (const RankProgram& list : plan.program(role)) {
      reused.Clear();
      Write(list, reused);
      static_cast<void>(part.AppendToString(&bytes));
    }
  }
  part.Clear();
  part.set_complete(true);
  static_cast<void>(part.AppendToString(&bytes));
  return bytes;
}

}  // namespace ppc
