// Mutates every field of a plan. Each mutant must be rejected, or run to the right result on a
// machine that, like the real one, trusts the plan: it has real queues and slots, and tensors that
// alias what they were computed from.
#include <map>
#include <set>

#include "io/plan_message.h"
#include "layer_calls.h"
#include "support/support.h"

namespace ppc::test {
namespace {

namespace pb = google::protobuf;
using Op = v1::Op;

class Machine {
 public:
  explicit Machine(const v1::Plan& plan)
      : plan_(plan), stages_(plan.stages_size()), ranks_(plan.train().ranks_size()) {}

  // Throws std::out_of_range on a tensor that is missing or overwritten.
  bool TrainsCorrectly() {
    for (bool moved = true; std::exchange(moved, false);) {
      for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
        while (Head(rank) != nullptr && Step(rank, *Head(rank))) moved = true;
      }
    }
    std::multiset<uint32_t> all;
    for (uint32_t microbatch = 0; microbatch < plan_.model().batch().accumulation(); ++microbatch) {
      all.insert(microbatch);
    }
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      const Rank& left = ranks_[rank];
      if (Head(rank) != nullptr || !left.sending.empty() || !left.under_way.empty()) return false;
    }
    return std::ranges::all_of(stages_, [&](const Stage& stage) {
      return stage.reduced == all && stage.gradients.empty();
    });
  }

 private:
  using Name = std::tuple<bool, uint32_t, uint32_t>;  // a gradient?, the stage it feeds, microbatch
  using Aliases = std::set<std::pair<uint32_t, int>>;  // slots, and how often each had been filled
  struct Rank {
    int next = 0;
    std::map<Name, Aliases> tensors;
    std::map<Name, Aliases> sending;
    std::map<Name, Aliases> saved_for_weights;
    std::map<uint32_t, int> fills;
    std::map<uint32_t, std::multiset<uint32_t>>
        under_way;  // collectives, and the gradients in each
  };
  struct Stage {
    std::multiset<uint32_t> gradients;
    std::multiset<uint32_t> reduced;
  };

  const Op* Head(int rank) const {
    const v1::RankProgram& list = plan_.train().ranks(rank);
    return ranks_[rank].next < list.ops_size() ? &list.ops(ranks_[rank].next) : nullptr;
  }

  static Aliases Read(Rank& rank, const std::map<Name, Aliases>& from, const Name& name) {
    for (const auto& [slot, fill] : from.at(name)) {
      if (rank.fills[slot] != fill) throw std::out_of_range("overwritten");
    }
    return from.at(name);
  }

  static Name Sent(const Op& op) {
    const bool gradient = op.direction() == Op::GRADIENT;
    return {gradient, gradient ? op.stage() - 1 : op.stage() + 1, op.microbatch()};
  }

  void Compute(Rank& rank, const Op& op) {
    const Name input{false, op.stage(), op.microbatch()};
    if (op.kind() == Op::FORWARD) {
      rank.tensors[{false, op.stage() + 1, op.microbatch()}] =
          op.stage() == 0 ? Aliases() : Read(rank, rank.tensors, input);
      return;
    }
    if (op.kind() != Op::BACKWARD_WEIGHT) {
      Aliases aliases = Read(rank, rank.tensors, {false, op.stage() + 1, op.microbatch()});
      if (op.stage() + 1 < stages_.size()) {
        aliases.merge(Read(rank, rank.tensors, {true, op.stage(), op.microbatch()}));
      }
      rank.saved_for_weights[input] = rank.tensors[{true, op.stage() - 1, op.microbatch()}] =
          aliases;
    }
    if (op.kind() == Op::BACKWARD_INPUT) return;
    Read(rank, rank.saved_for_weights, input);
    stages_.at(op.stage()).gradients.insert(op.microbatch());
  }

  bool Transfer(int index, const Op& send) {
    const Op* recv = Head(static_cast<int>(send.peer()));
    if (recv == nullptr || recv->kind() != Op::RECV || static_cast<int>(recv->peer()) != index) {
      return false;
    }
    const Name name{recv->direction() == Op::GRADIENT, recv->stage(), recv->microbatch()};
    if (name != Sent(send)) throw std::out_of_range("crossed");
    ranks_[index].sending[name] = Read(ranks_[index], ranks_[index].tensors, name);
    Rank& peer = ranks_[send.peer()];
    peer.tensors[name] = {{recv->slot(), ++peer.fills[recv->slot()]}};
    ++peer.next;
    return true;
  }

  // All ranks hold the tie in these plans, so a group with the pipeline's axis spans them all.
  bool Meet(const Op& op) {
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (Head(rank) == nullptr || Head(rank)->kind() != op.kind() ||
          Head(rank)->index() != op.index()) {
        return false;
      }
    }
    for (Rank& rank : ranks_) {
      rank.under_way[op.index()];
      ++rank.next;
    }
    return true;
  }

  bool StartCollective(Rank& rank, const Op& op) {
    const Planned& call = At(plan_.collectives(), op.index());
    const auto& listed = At(plan_.groups(), call.group()).axes();
    const std::set<int> axes(listed.begin(), listed.end());
    if (axes.contains(v1::RankGroup::PIPELINE)) return Meet(op);
    std::multiset<uint32_t>& carried = rank.under_way[op.index()];
    const bool sums_replicas = call.kind() == v1::Collective::ALL_REDUCE &&
                               axes == std::set<int>{v1::RankGroup::DATA, v1::RankGroup::CONTEXT};
    if (call.purpose() == Planned::GRADIENTS && sums_replicas) {
      carried.merge(stages_.at(call.index()).gradients);
    }
    ++rank.next;
    return true;
  }

  template <typename Entry>
  static const Entry& At(const pb::RepeatedPtrField<Entry>& table, uint32_t index) {
    if (index >= static_cast<uint32_t>(table.size())) throw std::out_of_range("no such entry");
    return table[static_cast<int>(index)];
  }

  bool Step(int index, const Op& op) {
    Rank& rank = ranks_[index];
    if (op.kind() == Op::RECV || (op.kind() == Op::SEND && !Transfer(index, op))) return false;
    if (op.kind() <= Op::BACKWARD_WEIGHT) Compute(rank, op);
    if (op.kind() == Op::WAIT) {
      Read(rank, rank.sending, Sent(op));
      rank.sending.erase(Sent(op));
    }
    if (op.kind() == Op::COLLECTIVE) return StartCollective(rank, op);
    if (op.kind() == Op::COLLECTIVE_WAIT) {
      for (const uint32_t microbatch : rank.under_way.at(op.index())) {
        stages_.at(At(plan_.collectives(), op.index()).index()).reduced.insert(microbatch);
      }
      rank.under_way.erase(op.index());
    }
    ++rank.next;
    return true;
  }

  const v1::Plan& plan_;
  std::vector<Stage> stages_;
  std::vector<Rank> ranks_;
};

// Calls `visit` once for each single change within `message`, and leaves it as it was.
void Mutate(pb::Message& message, const std::function<void()>& visit) {
  const pb::Reflection& access = *message.GetReflection();
  const std::unique_ptr<pb::Message> original(message.New());
  original->CopyFrom(message);
  const auto attempt = [&](const std::function<void()>& change) {
    change();
    visit();
    message.CopyFrom(*original);
  };
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const pb::FieldDescriptor* field = message.GetDescriptor()->field(i);
    if (field->name() == "source") continue;
    const int size = field->is_repeated() ? access.FieldSize(message, field) : 0;
    for (int k = 0; k < size; ++k) {
      attempt([&] {
        for (int j = k; j + 1 < size; ++j) access.SwapElements(&message, field, j, j + 1);
        access.RemoveLast(&message, field);
      });
      if (k > 0) attempt([&] { access.SwapElements(&message, field, k - 1, k); });
      if (field->message_type() != nullptr) {
        attempt([&] {
          access.AddMessage(&message, field)
              ->CopyFrom(access.GetRepeatedMessage(*original, field, k));
        });
        Mutate(*access.MutableRepeatedMessage(&message, field, k), visit);
      } else if (field->cpp_type() == pb::FieldDescriptor::CPPTYPE_STRING) {
        for (const char* text : {"", "3", "-b"}) {
          attempt([&] { access.SetRepeatedString(&message, field, k, text); });
        }
      } else if (field->cpp_type() == pb::FieldDescriptor::CPPTYPE_UINT64) {
        for (const uint64_t value : {uint64_t{0}, UINT64_MAX}) {
          attempt([&] { access.SetRepeatedUInt64(&message, field, k, value); });
        }
      }
    }
    if (field->is_repeated()) continue;
    for (const int64_t step : {int64_t{1}, int64_t{-1}, int64_t{INT32_MAX}}) {
      switch (field->cpp_type()) {
        case pb::FieldDescriptor::CPPTYPE_UINT32:
          attempt(
              [&] { access.SetUInt32(&message, field, access.GetUInt32(message, field) + step); });
          break;
        case pb::FieldDescriptor::CPPTYPE_UINT64:
          attempt(
              [&] { access.SetUInt64(&message, field, access.GetUInt64(message, field) + step); });
          break;
        case pb::FieldDescriptor::CPPTYPE_INT64:
          attempt(
              [&] { access.SetInt64(&message, field, access.GetInt64(message, field) + step); });
          break;
        case pb::FieldDescriptor::CPPTYPE_ENUM:
          attempt([&] {
            access.SetEnumValue(&message, field,
                                static_cast<int>(access.GetEnumValue(message, field) + step));
          });
          break;
        case pb::FieldDescriptor::CPPTYPE_DOUBLE:
          attempt([&] { access.SetDouble(&message, field, static_cast<double>(step)); });
          break;
        case pb::FieldDescriptor::CPPTYPE_BOOL:
          attempt([&] { access.SetBool(&message, field, step > 0); });
          break;
        case pb::FieldDescriptor::CPPTYPE_STRING:
          attempt([&] { access.SetString(&message, field, std::to_string(step)); });
          break;
        default:
          break;
      }
    }
    if (field->message_type() == nullptr || !access.HasField(message, field)) continue;
    attempt([&] { access.ClearField(&message, field); });
    Mutate(*access.MutableMessage(&message, field), visit);
  }
}

Verdict VerdictOn(const v1::Plan& message) {
  return Verify({std::make_shared<Plan>(FromMessage(message)), SourceMap()});
}

TEST_SUITE("mutation") {
  TEST_CASE("each mutant of a layer's collectives is rejected just if it can hang") {
    v1::Plan plan;
    ToMessage(*PlanOf(R"(
        cluster { nodes: 1 devices_per_node: 4 pipeline: 2 tensor: 2 } batch { micro: 1 }
        layers { outputs { dtype: F32 requires_grad: true }
          collectives { group: TENSOR when: "tp_rank == 0" tensor { dtype: F32 shape: ["b", "4"] } }
          collectives { group: TENSOR when: "tp_rank == 0" kind: ALL_GATHER tensor { dtype: I64 } }
          collectives { group: TENSOR when: "tp_rank == 1" tensor { dtype: F32 shape: ["1", "4"] } }
          collectives { group: TENSOR when: "tp_rank == 1" kind: ALL_GATHER tensor { dtype: I64 } }
          collectives { group: TENSOR pass: BACKWARD_INPUT kind: ALL_TO_ALL
                        tensor { dtype: F16 shape: ["1 + tp_rank", "2"] } } }
        layers { inputs { dtype: F32 requires_grad: true } outputs { dtype: F32 } })")
                   .plan,
              plan);
    int counts[2] = {};
    Mutate(*plan.mutable_model()->mutable_layers(0), [&] {
      const Diagnostics found = VerdictOn(plan).diagnostics;
      const bool hangs = found.Has(Code::kCollectiveMismatch) || found.Has(Code::kDeadlock);
      if (!hangs && !found.ok()) return;
      ++counts[hangs ? 1 : 0];
      REQUIRE_MESSAGE(LayersCanHang(FromMessage(plan), 0) == hangs, plan.model().DebugString());
    });
    CHECK(counts[0] > 40);
    CHECK(counts[1] > 40);
  }

  TEST_CASE("each mutant of a plan is rejected, or trains correctly") {
    for (const char* kind : {"ONE_F_ONE_B", "ZB_V"}) {
      const PlanFile file = PlanOf(
          Chain(std::vector<LayerCost>(4),
                Setup(2, 4) + fmt::format(R"(schedule {{ kind: {} }} eval_set {{ samples: 9 }}
        symbols {{ name: "k" max: 1 }} collectives {{ tensor {{ dtype: U8 shape: "k" }} }} ties {{ layers: ["l0", "l2"] parameter {{ dtype: F32 }} }})",
                                          kind)));
      v1::Plan plan;
      ToMessage(*file.plan, plan);
      REQUIRE(Machine(plan).TrainsCorrectly());
      int accepted = 0;
      int rejected_and_wrong = 0;
      Mutate(plan, [&] {
        const Verdict verdict = VerdictOn(plan);
        if (verdict.plan) {
          ++accepted;
          REQUIRE_MESSAGE(Machine(plan).TrainsCorrectly(), Encode(plan, Encoding::kText));
        } else if (!verdict.diagnostics.Has(Code::kBadInput) &&
                   !verdict.diagnostics.Has(Code::kWorldSizeMismatch)) {
          try {
            rejected_and_wrong += Machine(plan).TrainsCorrectly() ? 0 : 1;
          } catch (const std::out_of_range&) {
            ++rejected_and_wrong;
          }
        }
      });
      // The machine can tell: it passes harmless mutants, and fails many that the verifier rejects.
      CHECK(accepted > 100);
      CHECK(rejected_and_wrong > 200);
    }
  }
}

}  // namespace
}  // namespace ppc::test
