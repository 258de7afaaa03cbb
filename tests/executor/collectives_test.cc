// The collectives of the trainer and of layers, run and checked through the executor.
#include "ppc/executor/collectives.h"

#include "precompiled.h"
#include "trial.h"

namespace ppc::test {
namespace {

// Rank r passes r + 1, 2 (r + 1), and so on.
at::Tensor Counting(int rank, int64_t count) {
  return at::arange(1, count + 1, at::kFloat) * (rank + 1);
}

StepOptions Contributing(const Trial& trial) {
  return {.contribute = [&](const CollectiveCall& call) {
    return Counting(trial.rank(), call.shape[0]).to(ScalarTypeOf(call.spec.tensor->dtype));
  }};
}

TEST_CASE("each kind of collective gives its result, in each group") {
  const Design design{.dp = 2, .more = R"(
    collectives { name: "sum" kind: ALL_REDUCE group: WORLD tensor { dtype: F32 shape: "3" } }
    collectives { name: "all" kind: ALL_GATHER group: DATA tensor { dtype: I64 shape: "2" } }
    collectives { name: "news" kind: BROADCAST group: PIPELINE root: "2 + dp_rank"
                  tensor { dtype: F32 shape: "step" } }
    collectives { name: "part" kind: REDUCE_SCATTER group: DATA tensor { dtype: F32 shape: "3" } }
    collectives { name: "meet" kind: BARRIER group: WORLD }
    collectives { name: "alone" kind: ALL_GATHER group: TENSOR tensor { dtype: F32 shape: "2" } }
    collectives { name: "any" kind: ALL_REDUCE group: DATA when: "pp_rank == 1 && step % 2 == 0"
                  tensor { dtype: BOOL shape: "1" } }
    collectives { name: "deal" kind: ALL_TO_ALL group: DATA tensor { dtype: F32 shape: "4" } })"};
  OnAllRanks(design, [&](Trial& trial) {
    const int first = trial.rank() / 2 * 2;
    const int replica = trial.rank() % 2;
    for (int step = 1; step <= 2; ++step) {
      const Tensors results = trial.Train(FullBatches(design), Contributing(trial)).collectives;
      ExpectClose(results[0], Counting(0, 3) * 10, 0, "the sum");
      ExpectClose(results[1], at::stack({Counting(first, 2), Counting(first + 1, 2)}).to(at::kLong),
                  0, "the gathered tensor");
      ExpectClose(results[2], Counting(2 + replica, step), 0, "the broadcast");
      const at::Tensor sum = Counting(first, 3) + Counting(first + 1, 3);
      ExpectClose(results[3], at::constant_pad_nd(sum, {0, 1}).chunk(2)[replica], 0, "the part");
      Expect(!results[4].defined());
      ExpectClose(results[5], Counting(trial.rank(), 2).unsqueeze(0), 0, "a group of one");
      ExpectClose(results[6], first == 2 && step == 2 ? at::ones({1}, at::kBool) : at::Tensor(), 0,
                  "the conditional one");
      ExpectClose(
          results[7],
          at::cat({Counting(first, 4).chunk(2)[replica], Counting(first + 1, 4).chunk(2)[replica]}),
          0, "the parts that were dealt");
    }
  });
}

const char* const kUnevenBroadcast = R"(
    symbols { name: "n" min: 0 max: 6 varies: BY_RANK }
    symbols { name: "k" min: 0 max: 9 varies: BY_STEP }
    assume: "k != 7"
    collectives { name: "found" kind: BROADCAST group: WORLD root: "k % 2"
                  tensor { dtype: F32 shape: "n[k % 2]" } })";

TEST_CASE("the epilogue shares symbols that are known only at the end of the step") {
  const Design design{.more = kUnevenBroadcast};
  OnAllRanks(design, [&](Trial& trial) {
    for (const int k : {0, 1}) {
      StepOptions options = Contributing(trial);
      options.late_symbols = [&] {
        Symbols symbols{{"n", 4 * trial.rank()}};
        if (trial.rank() == 1) symbols["k"] = k;
        return symbols;
      };
      ExpectClose(trial.Train(FullBatches(design), options).collectives[0], Counting(k, 4 * k), 0,
                  "the broadcast");
    }
  });
}

TEST_CASE("symbols and tensors of collectives are checked, and gradients stay as they were") {
  using Spoil = std::function<void(int rank, StepOptions&)>;
  const auto late = [](const std::function<Symbols(int)>& symbols) -> Spoil {
    return [=](int rank, StepOptions& options) {
      options.symbols = {};
      options.late_symbols = [=] { return symbols(rank); };
    };
  };
  const std::vector<std::pair<std::string, Spoil>> cases{
      {"`n` is 7 on rank 1, but the plan was proved only from 0 to 6",
       late([](int rank) { return Symbols{{"n", 6 + rank}, {"k", 0}}; })},
      {"ranks disagree on `k`: rank 0 has 0, but rank 1 has 1",
       late([](int rank) { return Symbols{{"n", 1}, {"k", rank}}; })},
      {"the assumption `k != 7` is false", late([](int) { return Symbols{{"n", 1}, {"k", 7}}; })},
      {"the symbol `n` has no value on rank 0", late([](int) { return Symbols{{"k", 0}}; })},
      {"the tensor for the collective `found` is f32[3], but the plan declares",
       [](int, StepOptions& options) {
         options.contribute = [](const CollectiveCall&) { return at::zeros({3}); };
       }},
      {"was not given", [](int, StepOptions& options) { options.contribute = nullptr; }}};
  const Design design{.more = kUnevenBroadcast};
  for (const auto& [message, spoil] : cases) {
    OnAllRanks(design, [&](Trial& trial) {
      StepOptions options = Contributing(trial);
      options.symbols = {{"n", 2}, {"k", 0}};
      trial.Train(FullBatches(design), options);
      trial.ReferenceStep(FullBatches(design));
      spoil(trial.rank(), options);
      ExpectThrow<Error>([&] { trial.Train(FullBatches(design), options); }, message);
      trial.ExpectReferenceGradients();
    });
  }
}

TEST_CASE("evaluation collectives across replicas need the number of steps that was proved") {
  const Design design{.dp = 2, .eval_set = "samples: 48", .more = R"(
    collectives { name: "hits" group: DATA phase: EVAL tensor { dtype: F32 shape: "1" } })"};
  for (const int steps : {1, 2, 3}) {
    OnAllRanks(design, [&](Trial& trial) {
      Expect(trial.executor().RequiredEvalSteps() == 2);
      const auto pass = [&] {
        for (int step = 0; step < steps; ++step) {
          const StepResult result =
              trial.executor().EvalStep(trial.Share(FullBatches(design)), Contributing(trial));
          Expect(result.collectives[0].item<double>() == (trial.rank() < 2 ? 3 : 7));
        }
        Expect(trial.executor().FinishEval().weight == 48);
      };
      if (steps == 2) return pass();
      ExpectThrow<Error>(pass, "in this evaluation pass, but its collectives were proved for 2");
    });
  }
}

// The first layer lists an all-to-all among the replicas, and makes `call` after its forward.
Design WithExchange(const std::function<void(const LayerCall&, at::Device)>& call) {
  const auto edit_layer = [=](int index, Layer& layer, at::Device device) {
    if (index != 0) return;
    Then(layer, [=](const LayerCall& made, Tensors&) { call(made, device); });
  };
  const auto edit_model = [](v1::Model& model) {
    v1::Collective& listed = *model.mutable_layers(0)->add_collectives();
    listed.set_kind(v1::Collective::ALL_TO_ALL);
    listed.set_group(v1::Collective::DATA);
    listed.mutable_tensor()->set_dtype(v1::F32);
    for (const char* size : {"3", "2"}) listed.mutable_tensor()->add_shape(size);
  };
  return {.pp = 1, .dp = 3, .edit_layer = edit_layer, .edit_model = edit_model};
}

TEST_CASE("a layer deals out rows unevenly, in the group that it lists") {
  const Design design = WithExchange([](const LayerCall& call, at::Device device) {
    ExpectThrow<Error>([&] { call.group(Group::kContext); }, "gives its layers no CONTEXT group");
    Communicator& group = call.group(Group::kData);
    const auto rows_of = [](int rank) { return Counting(rank, 6).view({3, 2}); };
    const int own = group.rank();
    const at::Tensor rows = rows_of(own).to(device);
    ExpectThrow<Error>([&] { ExchangeRows(group, rows, {1, 1, 0}); }, "do not fit its rows");
    // Member 1 gets nothing at all.
    const std::vector<int64_t> counts[] = {{3, 0, 0}, {1, 0, 2}, {0, 0, 3}};
    const at::Tensor expected[] = {at::cat({rows_of(0), rows_of(1).slice(0, 0, 1)}),
                                   at::empty({0, 2}),
                                   at::cat({rows_of(1).slice(0, 1), rows_of(2)})};
    const ExchangedRows arrived = ExchangeRows(group, rows, counts[own]);
    Expect(arrived.rows.cpu().equal(expected[own]), "other rows arrived");
    Expect(arrived.counts == std::vector{counts[0][own], counts[1][own], counts[2][own]});
  });
  OnAllRanks(design, [&](Trial& trial) { trial.Train(FullBatches(design)); });
}

TEST_CASE("a call that a layer does not list, or leaves out, stops every rank") {
  using Call = std::function<void(Communicator&, const at::Tensor&)>;
  const std::vector<std::pair<std::string, Call>> cases{
      {"the forward pass has ended without the all-to-all `#0` of up to 6 f32",
       [](Communicator&, const at::Tensor&) {}},
      {"a layer starts the all-reduce of f32[3, 2] over the DATA group, but the plan has the "
       "all-to-all",
       [](Communicator& group, const at::Tensor& rows) {
         group.AllReduce(rows, Reduction::kSum)->Wait();
       }},
      {"starts the all-to-all of f64[6]",
       [](Communicator& group, const at::Tensor& rows) {
         ExchangeRows(group, rows.to(at::kDouble), {1, 1, 1});
       }},
      {"starts the all-to-all of f32[12]", [](Communicator& group, const at::Tensor& rows) {
         ExchangeRows(group, rows.repeat({2, 1}), {2, 2, 2});
       }}};
  for (const auto& [message, stray] : cases) {
    const Design design = WithExchange([&](const LayerCall& call, at::Device device) {
      Communicator& group = call.group(Group::kData);
      const at::Tensor rows = at::ones({3, 2}, device);
      if (group.rank() == 1) return stray(group, rows);
      ExchangeRows(group, rows, {1, 1, 1});
    });
    OnAllRanks(design, [&](Trial& trial) {
      ExpectThrow<Error>([&] { trial.Train(FullBatches(design)); }, message);
    });
  }
}

TEST_CASE("a replica with no microbatch adds zeros to a layer's sum") {
  Design design = WithExchange([](const LayerCall& call, at::Device device) {
    if (call.step == 0) return;  // the reference
    const at::Tensor count = at::full({3, 2}, 1.0, device);
    call.group(Group::kData).AllReduce(count, Reduction::kSum)->Wait();
    Expect(count[0][0].item<double>() == 3 - call.microbatch);
    Expect(call.filler == (call.microbatch > call.group(Group::kData).rank()));
  });
  design.edit_model = [list = design.edit_model](v1::Model& model) {
    list(model);
    model.mutable_layers(0)->mutable_collectives(0)->set_kind(v1::Collective::ALL_REDUCE);
  };
  OnAllRanks(design, [&](Trial& trial) {
    trial.ExpectStepMatches(RandomBatches({{3}, {3, 3}, {3, 3, 2}}));
  });
}

TEST_CASE("replicas whose layers gather from each other must run the same microbatches") {
  Design design = WithExchange([](const LayerCall&, at::Device) {
    throw std::logic_error("a layer ran, though its peer would not have");
  });
  design.edit_model = [list = design.edit_model](v1::Model& model) {
    list(model);
    model.mutable_layers(0)->mutable_collectives(0)->set_kind(v1::Collective::ALL_GATHER);
  };
  OnAllRanks(design, [&](Trial& trial) {
    ExpectThrow<Error>([&] { trial.Train(RandomBatches({{3, 3}, {3, 3}, {3}})); },
                       "microbatch 1 runs with 3 rows in replica 0, and with 0 in replica 2");
  });
}

TEST_CASE("a replica does not skip a backward in which the others would wait for it") {
  Design design{.pp = 1, .dp = 2, .recompute = true};
  design.edit_model = [](v1::Model& model) {
    v1::Collective& listed = *model.mutable_layers(0)->add_collectives();
    listed.set_kind(v1::Collective::BARRIER);
    listed.set_group(v1::Collective::DATA);
    listed.set_pass(v1::Collective::BACKWARD_WEIGHT);
  };
  design.edit_layer = [](int index, Layer& layer, at::Device) {
    if (index != kHead) return;
    layer.forward = [inner = layer.forward](const LayerCall& call) {
      Tensors inputs = call.inputs;
      inputs[0] = inputs[0].detach();
      return inner({inputs, call.data, call.symbols, call.real_rows, call.phase, call.step,
                    call.microbatch, call.replay, call.tensor_group});
    };
  };
  OnAllRanks(design, [&](Trial& trial) {
    ExpectThrow<Error>([&] { trial.Train(FullBatches(design)); }, "(number 0) got no gradient");
  });
}

}  // namespace
}  // namespace ppc::test
