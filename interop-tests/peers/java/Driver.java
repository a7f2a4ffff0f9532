import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.protobuf.ByteString;
import io.grpc.*;
import io.grpc.MethodDescriptor.MethodType;
import io.grpc.netty.NettyChannelBuilder;
import io.grpc.netty.NettyServerBuilder;
import io.grpc.protobuf.ProtoUtils;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.util.*;
import java.util.concurrent.*;
import probe.ProbeOuterClass.Reply;
import probe.ProbeOuterClass.Task;

/** The grpc-java peer: a Probe server, and a client that obeys the runner. */
public class Driver {
  static final Gson JSON =
      new GsonBuilder().setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES).create();
  static final Map<String, MethodType> SHAPES =
      Map.of(
          "Unary", MethodType.UNARY,
          "Download", MethodType.SERVER_STREAMING,
          "Upload", MethodType.CLIENT_STREAMING,
          "Chat", MethodType.BIDI_STREAMING);
  static final Metadata.Key<String> ECHO_INITIAL = key("x-grpc-test-echo-initial");
  static final Metadata.Key<byte[]> ECHO_TRAILING = binaryKey("x-grpc-test-echo-trailing-bin");
  static final PrintStream EVENTS = new PrintStream(System.out, true, StandardCharsets.UTF_8);

  static class Order {
    String order, id, target, method, path, gzip;
    Long budgetMs;
    long waitMs, count;
    ArrayDeque<Integer> sizes;
    boolean inTurns, holdOpen;
    Map<String, String> metadata;
  }

  static void report(String event, Map<String, Object> fields) {
    var line = new HashMap<>(fields);
    line.put("event", event);
    EVENTS.println(JSON.toJson(line));
  }

  static Metadata.Key<String> key(String name) {
    return Metadata.Key.of(name, Metadata.ASCII_STRING_MARSHALLER);
  }

  static Metadata.Key<byte[]> binaryKey(String name) {
    return Metadata.Key.of(name, Metadata.BINARY_BYTE_MARSHALLER);
  }

  static <T> Metadata only(Metadata metadata, Metadata.Key<T> key) {
    var selected = new Metadata();
    selected.merge(metadata, Set.of(key));
    return selected;
  }

  static ByteString zeros(int size) {
    return ByteString.copyFrom(new byte[size]);
  }

  static MethodDescriptor<Task, Reply> descriptor(String method) {
    return MethodDescriptor.newBuilder(
            ProtoUtils.marshaller(Task.getDefaultInstance()),
            ProtoUtils.marshaller(Reply.getDefaultInstance()))
        .setType(SHAPES.get(method))
        .setFullMethodName("probe.Probe/" + method)
        .build();
  }

  static ServerCall.Listener<Task> handle(ServerCall<Task, Reply> call, Metadata headers) {
    String id = headers.get(key("x-call-id"));
    var started = new HashMap<String, Object>(Map.of("id", id));
    Deadline deadline = Context.current().getDeadline();
    if (deadline != null) {
      started.put("budget_ms", deadline.timeRemaining(TimeUnit.MICROSECONDS) / 1000.0);
    }
    report("started", started);

    var tasks = new LinkedBlockingQueue<Optional<Task>>();
    var worker =
        new Thread(() -> report("ended", Map.of("id", id, "finished", work(call, headers, tasks))));
    if ("replies".equals(headers.get(key("x-gzip")))) {
      call.setCompression("gzip");
    }
    call.request(Integer.MAX_VALUE);
    call.sendHeaders(only(headers, ECHO_INITIAL));
    worker.start();
    Context.current().addListener(context -> worker.interrupt(), Runnable::run);
    return new ServerCall.Listener<>() {
      @Override
      public void onMessage(Task task) {
        report("received", Map.of("id", id, "size", task.getPayload().size()));
        tasks.add(Optional.of(task));
      }

      @Override
      public void onHalfClose() {
        tasks.add(Optional.empty());
      }
    };
  }

  /** Returns whether the work ran to its end. */
  static boolean work(
      ServerCall<Task, Reply> call, Metadata headers, BlockingQueue<Optional<Task>> tasks) {
    MethodType shape = call.getMethodDescriptor().getType();
    var replySizes = new Scanner(Objects.toString(headers.get(key("x-reply-sizes")), ""));
    byte[] failure = headers.get(binaryKey("x-fail-with-bin"));
    long received = 0;
    try {
      for (var next = tasks.take(); next.isPresent(); next = tasks.take(), received++) {
        if (failure != null) {
          String message = new String(failure, StandardCharsets.UTF_8);
          call.close(Status.UNKNOWN.withDescription(message), new Metadata());
          return false;
        }
        long rounds = shape == MethodType.SERVER_STREAMING ? next.get().getCount() : 1;
        for (; rounds > 0; rounds--) {
          Thread.sleep(next.get().getWaitMs());
          if (shape != MethodType.CLIENT_STREAMING) {
            int size = replySizes.hasNext() ? replySizes.nextInt() : 0;
            call.sendMessage(Reply.newBuilder().setPayload(zeros(size)).build());
          }
        }
      }
    } catch (InterruptedException cancelled) {
      return false;
    }
    if (received == 0 && shape.clientSendsOneMessage()) {
      // A reset discards a request that is still unread, and the half-close is delivered anyway.
      call.close(Status.INTERNAL.withDescription("no request"), new Metadata());
      return false;
    }
    if (shape == MethodType.CLIENT_STREAMING) {
      call.sendMessage(Reply.newBuilder().setCount(received).build());
    }
    call.close(Status.OK, only(headers, ECHO_TRAILING));
    return true;
  }

  static ClientCall<Task, Reply> start(Channel channel, Order order) {
    var options = CallOptions.DEFAULT;
    if (order.budgetMs != null) {
      options = options.withDeadlineAfter(order.budgetMs, TimeUnit.MILLISECONDS);
    }
    if (order.gzip != null) {
      options = options.withCompression("gzip");
    }
    var headers = new Metadata();
    order.metadata.forEach(
        (name, value) -> {
          if (name.endsWith("-bin")) {
            headers.put(binaryKey(name), Base64.getDecoder().decode(value));
          } else {
            headers.put(key(name), value);
          }
        });
    var method = descriptor(order.method);
    if (order.path != null) {
      method = method.toBuilder().setFullMethodName(order.path.substring(1)).build();
    }
    var call = channel.newCall(method, options);
    call.start(
        new ClientCall.Listener<>() {
          final Map<String, Object> line = new HashMap<>(Map.of("id", order.id));

          @Override
          public void onHeaders(Metadata initial) {
            line.put("initial", initial.get(ECHO_INITIAL));
          }

          @Override
          public void onMessage(Reply reply) {
            report("reply", Map.of("id", order.id, "size", reply.getPayload().size()));
            if (order.inTurns) {
              send(call, order);
            }
          }

          @Override
          public void onClose(Status status, Metadata trailers) {
            line.put("code", status.getCode().value());
            line.put("message", Objects.toString(status.getDescription(), ""));
            if (trailers.containsKey(ECHO_TRAILING)) {
              line.put("trailing", Base64.getEncoder().encodeToString(trailers.get(ECHO_TRAILING)));
            }
            report("status", line);
          }
        },
        headers);
    call.request(Integer.MAX_VALUE);
    send(call, order);
    return call;
  }

  /** Sends all that may be sent before the next reply. */
  static void send(ClientCall<Task, Reply> call, Order order) {
    synchronized (call) {
      while (!order.sizes.isEmpty()) {
        var task = Task.newBuilder().setWaitMs(order.waitMs).setCount(order.count);
        call.sendMessage(task.setPayload(zeros(order.sizes.remove())).build());
        if (order.inTurns) {
          return;
        }
      }
      if (!order.holdOpen) {
        call.halfClose();
      }
    }
  }

  public static void main(String[] arguments) throws Exception {
    var service = ServerServiceDefinition.builder("probe.Probe");
    SHAPES.keySet().forEach(method -> service.addMethod(descriptor(method), Driver::handle));
    var address = new InetSocketAddress("127.0.0.1", 0);
    var server = NettyServerBuilder.forAddress(address).addService(service.build()).build().start();
    report("listening", Map.of("port", server.getPort()));

    var channels = new HashMap<String, Channel>();
    var calls = new HashMap<String, ClientCall<Task, Reply>>();
    var orders = new BufferedReader(new InputStreamReader(System.in));
    for (String line; (line = orders.readLine()) != null; ) {
      Order order = JSON.fromJson(line, Order.class);
      if (order.order.equals("cancel")) {
        calls.get(order.id).cancel("cancelled by the runner", null);
      } else {
        var channel =
            channels.computeIfAbsent(
                order.target, target -> NettyChannelBuilder.forTarget(target).usePlaintext().build());
        calls.put(order.id, start(channel, order));
      }
    }
    System.exit(0);
  }
}
