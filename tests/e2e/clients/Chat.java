import java.io.ByteArrayInputStream;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;

/**
 * Java's HttpClient at its defaults, with which it offers HTTP/2 in every request.
 *
 * <p>It takes a base URL, and then a word for each request to send on its one connection, such as
 * "chunked,expect,stream". It prints each reply's status and body on one line.
 */
public class Chat {
    public static void main(String[] arguments) throws Exception {
        var client = HttpClient.newHttpClient();
        for (int index = 1; index < arguments.length; index++) {
            var how = arguments[index];
            var body = """
                {"model": "local", "stream": %b, "user": "%s", "messages": [{"role": "user", "content": "%s"}]}
                """.formatted(how.contains("stream"), "x".repeat(how.contains("large") ? 500_000 : 1), how)
                .getBytes();
            var request = HttpRequest.newBuilder(URI.create(arguments[0] + "/chat/completions"))
                .expectContinue(how.contains("expect"))
                .POST(how.contains("chunked")
                    ? BodyPublishers.ofInputStream(() -> new ByteArrayInputStream(body))
                    : BodyPublishers.ofByteArray(body))
                .build();
            var reply = client.send(request, BodyHandlers.ofString());
            System.out.println(reply.statusCode() + " " + reply.body().replace('\n', ' '));
        }
    }
}
