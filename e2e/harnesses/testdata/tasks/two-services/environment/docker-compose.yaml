services:
  main:
    depends_on:
      shop:
        condition: service_healthy
  shop:
    image: busybox:1.37
    command: [sh, -c, "mkdir /www && echo ${PRICE} >/www/price.txt && httpd -f -p 8080 -h /www"]
    healthcheck:
      test: [CMD, wget, -O, /dev/null, "http://127.0.0.1:8080/price.txt"]
      interval: 10s
      retries: 30
